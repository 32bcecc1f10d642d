"""Count a template's steps and the text that it makes.

Jinja's sandbox bounds neither, and one filter call can fill the memory, so a bound on the output would come too late.
No clock is read, so a row fails on every machine or on none.
"""

import re
from collections.abc import Callable, Iterable, Iterator, MappingView
from functools import reduce
from operator import add, length_hint
from typing import Any

#: A step is about one node of the template, one item of a list, or this many characters read.
_CHARACTERS_A_STEP = 32
_ITEM_CHARACTERS = 4
_LARGEST_NUMBER_BITS = 1024
_WIDEST_INDENT = 64
#: Their time or their result may be the product of their arguments' sizes.
_MULTIPLYING = {
    *("batch", "center", "expandtabs", "indent", "ljust", "lstrip", "rjust", "round", "rstrip", "slice", "strip"),
    *("to_bytes", "tojson", "translate", "trim", "wordwrap", "zfill", "fromkeys", "strftime_now"),
}
_FORMATTING = {"format", "format_map", "%"}
_WIDE_FIELD = re.compile(r"%(\([^)]*\))?[-#0 +.\d]{0,20}?(\*|\d{4})|\{[^{}:]*:[^{}]{0,20}?(\{|\d{4})|%\([^)]*\(")


class TemplateFault(Exception):
    """What the template did, in words that follow "the chat template"."""


class TemplateRunaway(TemplateFault):
    pass


class Meter:
    def __init__(self, template_characters: int) -> None:
        self._own = 2 * template_characters + (32 << 10)
        self.allow(0, 0)

    def allow(self, characters: int, messages: int) -> None:
        """Set the budget for all renderings of one conversation. Some templates scan every message for each message."""
        self._steps = min((1 << 21) + messages * (messages + 16 << 10) + (characters << 7), 1 << 28)
        self._characters = (1 << 25) + characters * (128 + 4 * min(messages, 256))
        self._largest = self._own + 16 * characters + (messages << 10)

    def spend(self, steps: int) -> bool:
        self._steps -= steps
        if self._steps < 0:
            raise TemplateRunaway("takes too many steps, as if it would never end")
        return True

    def make(self, characters: int) -> None:
        self._characters -= characters
        if characters > self._largest or self._characters < 0:
            raise TemplateRunaway("builds far more text than the conversation holds")

    def size(self, value: Any) -> int:
        """Return about how many characters a value would print, counting what it holds twice as two."""
        if isinstance(value, str | bytes):
            self.spend(1 + len(value) // _CHARACTERS_A_STEP)
            return len(value)
        if isinstance(value, int):
            if value.bit_length() > _LARGEST_NUMBER_BITS:
                raise TemplateRunaway("builds a huge number")
            return value.bit_length() // 3
        if isinstance(value, dict):
            value = [*value, *value.values()]
        elif not isinstance(value, list | tuple | range | set | MappingView):
            return 1
        self.spend(4 * len(value) + 4)
        return _ITEM_CHARACTERS * len(value) + sum(map(self.size, value))  # type: ignore[call-overload]

    def read(self, value: Any) -> Any:
        self.size(value)
        return value

    def made(self, value: Any) -> Any:
        if isinstance(value, Iterator):
            return map(self.made, value)
        self.make(self.size(value))
        return value

    def cut(self, value: Any) -> Any:
        """Charge for a slice. A slice holds nothing new, and is no larger than what it was cut from."""
        if isinstance(value, str):
            return self.made(value)
        self.spend(len(value))
        return value

    def printed(self, value: Any) -> Any:
        if type(value) is not str:
            self.made(value)
        return value

    def joined(self, pieces: Iterable[str]) -> str:
        pieces = list(pieces)
        self.make(sum(map(len, pieces)))
        return "".join(pieces)

    def added(self, *terms: Any) -> Any:
        for term in terms:
            if type(term) is not str:
                self.make(sum(map(self.size, terms)))
                return reduce(add, terms)
        self.make(sum(map(len, terms)))
        return "".join(terms)

    def concatenated(self, *terms: Any) -> str:
        return self.joined([str(self.printed(term)) for term in terms])

    def multiplied(self, left: Any, right: Any) -> Any:
        for items, times in ((left, right), (right, left)):
            if isinstance(times, int) and not isinstance(items, int | float):
                self.make(self.size(items) * max(times, 0))
        return self.read(left * right)

    def raised(self, base: Any, power: Any) -> Any:
        if isinstance(power, int) and power > _LARGEST_NUMBER_BITS:
            raise TemplateRunaway("builds a huge number")
        return self.read(base**power)

    def remainder(self, left: Any, right: Any) -> Any:
        return left % right if type(left) is int else self.called("%", lambda: left % right, left, [right])

    def called(self, name: str, call: Callable[[], Any], subject: Any, arguments: list[Any]) -> Any:
        """A filter or a method. The worst that it may build is charged before it runs."""
        size, sizes = self.size(subject), [self.size(each) for each in arguments]
        if name in _MULTIPLYING and arguments:
            widest = max(abs(each) if isinstance(each, int) else n for each, n in zip(arguments, sizes, strict=True))
            if name == "tojson" and widest > _WIDEST_INDENT:
                raise TemplateRunaway("builds far more text than the conversation holds")
            self.make(widest * (1024 if name == "round" else 1))
            self.spend((size + 1) * widest // 8)
        elif name == "replace" and len(arguments) > 1:
            self.make(str(subject).count(str(arguments[0])) * sizes[1])
        elif name == "join" and arguments:  # the filter's subject is the items, and the method's the separator
            self.make(len(subject) * max(length_hint(arguments[0]), 0 if isinstance(subject, str) else sizes[0]))
        elif name == "sum":
            self.spend(size * size // 256)
        elif name in _FORMATTING:
            if _WIDE_FIELD.search(pattern := str(subject)):
                raise TemplateRunaway("builds far more text than the conversation holds")
            self.make((pattern.count("%") + pattern.count("{")) * max(sizes, default=0) // 4)
        return self.made(call())
