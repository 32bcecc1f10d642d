"""Run a stranger's template as `transformers` does, but on a fixed date, and count its steps and its text.

Jinja's sandbox bounds neither, and one filter call can fill the memory, so a bound on the output would come too late.
No clock is read, so a row fails on every machine or on none.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView
from datetime import datetime
from functools import partial, reduce, wraps
from operator import add, length_hint
from typing import Any, NoReturn

from jinja2 import Environment, TemplateError, TemplateSyntaxError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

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
        """Call a filter or a method. The worst that it may build is charged before it runs."""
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


TODAY = datetime(2025, 1, 1)
NO_MARKS = ("", "")

_MARK = "tokenmill_generation_marks"
_OPERATORS = {nodes.Mul: "multiplied", nodes.Pow: "raised", nodes.Mod: "remainder"}
_METERING = ("spend", "read", "made", "cut", "printed", "added", "concatenated", *_OPERATORS.values())
_FREE_FILTERS = ("length", "count", "default", "d", "first", "last", "items")
#: One gives another text each time, and the others take a time that their input's size does not bound.
_WITHHELD_FILTERS = ("random", "pprint", "urlize", "striptags")
_READING_TESTS = (
    *("in", "lower", "upper", "==", "eq", "equalto", "!=", "ne", ">", "gt", "greaterthan", ">=", "ge"),
    *("<", "lt", "lessthan", "<=", "le"),
)
_DICT_ATTRIBUTES = frozenset(dir(dict))
_CAPTURING = (nodes.Macro, nodes.AssignBlock, nodes.FilterBlock, nodes.Block, nodes.CallBlock)
_INTERNALS = "reaches for Python's internals"


def _applied(name: str, first: nodes.Expr, *others: nodes.Expr) -> nodes.Filter:
    """Call the meter as a filter, which compiles to a plain call. A template cannot spell a name with a space."""
    return nodes.Filter(first, f"meter {name}", list(others), [], None, None, lineno=first.lineno)


class _Generation(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        opens, closes = (
            nodes.Output([nodes.Getitem(nodes.Name(_MARK, "load"), nodes.Const(side), "load")]) for side in (0, 1)
        )
        return nodes.Scope([opens, *body, closes]).set_lineno(line)


def _steps(node: nodes.Node) -> int:
    """Count the steps of one pass through a node, without those of its inner loops."""
    inner = [node.iter, *node.else_] if isinstance(node, nodes.For) else node.iter_child_nodes()
    return 1 + sum(map(_steps, inner))


class _Metered(NodeTransformer):
    """Sends whatever can repeat or grow through the meter."""

    def visit(self, node: Any, *_: Any, **__: Any) -> Any:
        if isinstance(node, nodes.Add):
            terms: list[nodes.Expr] = []
            while isinstance(node, nodes.Add):
                node, terms = node.left, [node.right, *terms]
            return _applied("added", *map(self.visit, [node, *terms]))
        self.generic_visit(node)
        match node:
            case nodes.Getattr(attr=name) | nodes.Getitem(arg=nodes.Const(value=str(name))) if name.startswith(
                "__"
            ) and name.endswith("__"):
                raise TemplateFault(f"{_INTERNALS} ({name[:40]}, on line {node.lineno})")
            case nodes.For() | nodes.Macro() | nodes.CallBlock() | nodes.Block():
                cost = _applied("spend", nodes.Const(8 + sum(map(_steps, node.iter_child_nodes())), lineno=node.lineno))
                if isinstance(node, nodes.For) and node.test:
                    node.test = nodes.And(cost, node.test, lineno=node.lineno)
                else:
                    node.body.insert(0, nodes.ExprStmt(cost, lineno=node.lineno))
            case nodes.Mul() | nodes.Pow() | nodes.Mod():
                return _applied(_OPERATORS[type(node)], node.left, node.right)
            case nodes.Sub():
                return _applied("made", node)
            case nodes.Concat():
                return _applied("concatenated", *node.nodes)
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load"):
                return _applied("made", node)
            case nodes.Getitem(arg=nodes.Slice()):
                return _applied("cut", node)
            case nodes.Output():
                node.nodes = [each if _is_counted(each) else _applied("printed", each) for each in node.nodes]
            case nodes.Compare():
                for operand in node.ops:
                    if not isinstance(operand.expr, nodes.Const):
                        operand.expr = _applied("read", operand.expr)
        return node


def _is_counted(node: nodes.Node) -> bool:
    return isinstance(node, nodes.TemplateData | nodes.Const | nodes.Filter) and (
        getattr(node, "name", None) not in _FREE_FILTERS
    )


def _sought(tree: nodes.Template) -> Iterator[nodes.Const]:
    """Yield the strings that the template looks for in other strings."""
    for node in tree.find_all((nodes.Compare, nodes.Call, nodes.Filter)):
        match node:
            case nodes.Compare():
                operands = [node.expr, *(each.expr for each in node.ops)]
            case nodes.Call(node=nodes.Getattr()) | nodes.Filter(name="replace"):
                operands = node.args[:1]
            case _:
                operands = []
        yield from (each for each in operands if isinstance(each, nodes.Const) and isinstance(each.value, str))


class _Variables(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # what it holds may change after it was metered


def _reject(message: Any) -> NoReturn:
    raise TemplateFault(f"rejects it: {str(message)[:300].strip().removesuffix('.')}")


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def strftime_now(pattern: str) -> str:
    return TODAY.strftime(pattern[:200])


class _Environment(ImmutableSandboxedEnvironment):
    def __init__(self, meter: Meter) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols], optimized=False)
        self._meter, self.concat = meter, meter.joined  # type: ignore[assignment, misc]
        self.globals = {name: self.globals[name] for name in ("range", "dict", "cycler", "joiner")}
        self.globals |= {"namespace": _Variables, "raise_exception": _reject, "strftime_now": strftime_now}
        self.filters = {
            name: function if name in _FREE_FILTERS else self._metered(name, function)
            for name, function in (self.filters | {"tojson": _to_json}).items()
            if name not in _WITHHELD_FILTERS
        }
        self.filters |= {f"meter {name}": getattr(meter, name) for name in _METERING}
        self.tests |= {name: self._metered(name, self.tests[name]) for name in _READING_TESTS}

    def _metered(self, name: str, function: Any) -> Any:
        @wraps(function)
        def metered(*given: Any, **named: Any) -> Any:
            passed = int(isinstance(given[0], Context | Environment | nodes.EvalContext))  # where Jinja hands one over
            subject, *others = given[passed:]
            if name in ("join", "sum"):
                subject = list(subject)
            call = partial(function, *given[:passed], subject, *others, **named)
            return self._meter.called(name, call, subject, [*others, *(named[key] for key in sorted(named)[::-1])])

        return metered

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Look up an attribute. The usual cases skip the general checks, which take most of a rendering's time."""
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if (kind is LoopContext or kind is _Variables) and attribute[0] != "_" and hasattr(obj, attribute):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def unsafe_undefined(self, obj: Any, attribute: str) -> Any:
        if attribute.startswith("_"):
            raise TemplateFault(f"{_INTERNALS} ({attribute[:40]})")
        return super().unsafe_undefined(obj, attribute)

    def call(self, context: Context, function: Any, /, *given: Any, **named: Any) -> Any:  # type: ignore[override]
        self._meter.spend(16)
        name, subject = getattr(function, "__name__", ""), getattr(function, "__self__", None)
        if type(function) is Macro or function is _Variables or (type(subject) is dict and name == "get"):
            if getattr(function, "catch_varargs", False) or getattr(function, "catch_kwargs", False):
                self._meter.made([given, [value for key, value in named.items() if not key.startswith("_")]])
            return super().call(context, function, *given, **named)
        if name == "join":
            given = tuple(map(list, given))
        subject = getattr(getattr(function, "__wrapped__", None), "__self__", subject)  # as str.format is
        arguments = [*given, *(value for key, value in named.items() if key not in ("_loop_vars", "_block_vars"))]
        return self._meter.called(name, partial(super().call, context, function, *given, **named), subject, arguments)


def _fault(error: Exception) -> TemplateFault:
    if isinstance(error, TemplateFault):
        return error
    if isinstance(error, RecursionError):
        return TemplateRunaway("nests or calls itself too deeply")
    if isinstance(error, OverflowError):
        return TemplateRunaway(f"builds something too large ({str(error)[:100].removesuffix('.')})")
    if isinstance(error, TemplateSyntaxError):
        return TemplateFault(f"is not valid Jinja, on line {error.lineno}: {str(error.message).removesuffix('.')}")
    kind = "" if isinstance(error, TemplateError) else f"{type(error).__name__}: "
    verb = "does what the sandbox forbids" if isinstance(error, SecurityError) else "fails"
    return TemplateFault(f"{verb} ({kind}{str(error)[:200].removesuffix('.')})")


class Sandbox:
    """A compiled chat template. For one thread at a time. Raises only TemplateFault."""

    def __init__(
        self, text: str, variables: Mapping[str, str], meter: Meter, respell: Callable[[str], str] = str
    ) -> None:
        """Compile the template. `respell` changes the strings that the template looks for."""
        self.wants_parts = False  # whether a content is handed over as a list of parts
        self._meter, environment = meter, _Environment(meter)
        self._variables = {**variables, "tools": None, "documents": None}
        try:
            tree = environment.parse(text)
            sought = list(_sought(tree))
            self.sought = list(dict.fromkeys(each.value for each in sought))
            for each in sought:
                each.value = respell(each.value)
            self.marked = _has_marks(tree)
            self.reads_its_marks = any(map(_has_marks, tree.find_all(_CAPTURING)))
            self._template = environment.from_string(_Metered().visit(tree).set_environment(environment))
        except Exception as error:
            raise _fault(error) from None
        self._template.globals = dict(environment.globals)  # each rendering copies them, slowly from Jinja's ChainMap

    def render(self, messages: list[Any], beside: Any, prompt: bool = False, marks: tuple[str, str] = NO_MARKS) -> str:
        """Render the messages. `marks` are written where `{% generation %}` opens and closes."""
        if self.wants_parts:
            messages = [each | {"content": [{"type": "text", "text": each.get("content", "")}]} for each in messages]
        given = {"messages": messages, **(beside or {}), "add_generation_prompt": prompt, _MARK: marks}
        try:
            return self._meter.joined(self._template.generate(self._variables | given))
        except Exception as error:
            raise _fault(error) from None


def _has_marks(node: nodes.Node) -> bool:
    return any(each.name == _MARK for each in node.find_all(nodes.Name))
