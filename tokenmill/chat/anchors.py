"""Find where each message stands in a rendered text, without searching for what it says.

The conversation is rendered again with a number after each text. The numbers count only if taking them out gives the
first rendering exactly. Digits survive whatever a template does to case, quotes or escapes.
"""

import json
import re
from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

from tokenmill.chat.conversation import Conversation, NoContent
from tokenmill.chat.sandbox import Sandbox, TemplateFault, TemplateRunaway

#: How control tokens are spelled, whether or not the tokenizer has them.
TAG = r"<[^<>\s]{1,60}>|\[/?[A-Z][A-Z_]{1,40}\]|◁[^◁▷\s]{1,40}▷"
CONTENT = -1

Messages = list[dict[str, Any]]

_LAST_TAGS = re.compile(rf"(?:\s|{TAG})*\Z")
_TAGS_WITHIN = 200
_DIGITS = 8
_OPENS, _CLOSES = 0, 1


class Anchor(NamedTuple):
    at: int  # in the text without anchors
    message: int
    call: int  # which tool call's name ends here, or CONTENT
    rest: str  # of the content, after the anchor


class Anchored(NamedTuple):
    text: str
    anchors: list[Anchor]  # in the text's order
    marks: list[int]  # where `{% generation %}` opens and closes, in turn


def _handed_over(message: dict[str, Any], strict: bool, arguments_as_text: bool) -> dict[str, Any]:
    message = dict(message)
    if reasoning := [message[key] for key in ("reasoning_content", "thinking", "reasoning") if key in message]:
        message = {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
    if type(message["content"]) is NoContent:
        message["content"] = ""
        if strict:
            del message["content"]
    if arguments_as_text and "tool_calls" in message:
        message["tool_calls"] = [
            _with(call, "arguments", json.dumps(call["function"]["arguments"], ensure_ascii=False))
            for call in message["tool_calls"]
        ]
    return message


def _with(call: dict[str, Any], key: str, value: str) -> dict[str, Any]:
    return call | {"function": call["function"] | {key: value}}


def first_rendering(sandbox: Sandbox, conversation: Conversation) -> tuple[Messages, str]:
    """Render the messages in the first form that the template takes.

    The forms are that of `transformers`, then with a content always, then with arguments as text.
    """
    faults, tried = [], []
    for form in ((True, False), (False, False), (False, True)):
        if (messages := [_handed_over(each, *form) for each in conversation.messages]) not in tried:
            tried.append(messages)
            try:
                return messages, sandbox.render(messages, conversation.beside)
            except TemplateRunaway:
                raise
            except TemplateFault as fault:
                faults.append(fault)
    raise faults[0]


def _at_the_end(content: str) -> int:
    return len(content.rstrip())


def _before_last_tags(content: str) -> int:
    found = _LAST_TAGS.search(content, max(_at_the_end(content) - _TAGS_WITHIN, 0), _at_the_end(content))
    return len(content[: found.start() if found else 0].rstrip())


class Anchoring:
    """A conversation's messages with anchors in them."""

    def __init__(self, sandbox: Sandbox, messages: Messages, beside: Any, text: str, place: Any = _at_the_end) -> None:
        """Put anchors into the messages.

        `place` says where in a content its anchor goes, with 0 for nowhere. None puts none at all.
        """
        self._sandbox, self._beside, self.messages = sandbox, beside, messages
        # It has one 9, so no digits before or after it can make it match elsewhere.
        self._sign = next(sign for n in count() if (sign := f"9{0o3175062417356 + n:o}") not in text)
        self.placed: list[Anchor] = []
        self._anchored = [self._anchor(*each, place) for each in enumerate(messages)] if place else messages

    def _spelled(self, number: int) -> str:
        return f"{self._sign}{number:0{_DIGITS}}"

    def _new(self, message: int, call: int, rest: str = "") -> str:
        self.placed.append(Anchor(0, message, call, rest))
        return self._spelled(_CLOSES + len(self.placed))

    def _anchor(self, index: int, message: dict[str, Any], place: Any) -> dict[str, Any]:
        message, content = dict(message), message.get("content", "")
        if at := place(content):
            message["content"] = content[:at] + self._new(index, CONTENT, content[at:]) + content[at:]
        if calls := message.get("tool_calls"):
            names = [call["function"]["name"] + self._new(index, number) for number, call in enumerate(calls)]
            message["tool_calls"] = [_with(call, "name", name) for call, name in zip(calls, names, strict=True)]
        return message

    def rendered(self, before: int | None = None) -> Anchored:
        """Render the whole conversation, or the prompt for the message at `before`."""
        marks = self._spelled(_OPENS), self._spelled(_CLOSES)
        text = self._sandbox.render(self._anchored[:before], self._beside, before is not None, marks)
        first, *others = text.split(self._sign)
        found, at, depth, named = Anchored("", [], []), len(first), 0, set()
        for piece in others:
            digits = piece[:_DIGITS]
            if not digits.isdecimal() or (number := int(digits)) > _CLOSES + len(self.placed):
                return found
            if number <= _CLOSES:
                depth += 1 if number == _OPENS else -1
                if depth == (number == _OPENS):
                    found.marks.append(at)
            elif number not in named:
                anchor = self.placed[number - _CLOSES - 1]
                found.anchors.append(Anchor(at, *anchor[1:]))
                if anchor.call != CONTENT:  # a tool's result may repeat its name
                    named.add(number)
            at += len(piece) - _DIGITS
        return found._replace(text="".join([first, *(piece[_DIGITS:] for piece in others)]) if not depth else "")


def _left_out(anchoring: Anchoring, found: Anchored) -> Iterator[str]:
    """Yield what the template left out.

    A template may drop a reply's reasoning, and what it says beside a tool call. Nothing else may go.
    """
    shown = {(each.message, each.call) for each in found.anchors}
    for _, index, call, rest in anchoring.placed:
        message = anchoring.messages[index]
        if call != CONTENT and (index, call) not in shown:
            yield f"leaves out a tool call of message {index}"
        may_go = message["role"] == "assistant" and (rest.strip() or "tool_calls" in message)
        if (index, call) not in shown and not may_go:
            yield f"leaves out message {index}, whose role is {message['role']}"
    for index, message in enumerate(() if anchoring.placed else anchoring.messages):
        names = [call["function"]["name"] for call in message.get("tool_calls", ())]
        if not all(each.strip() in found.text for each in (message.get("content", ""), *names)):
            yield f"changes message {index} so that it cannot be found"


def anchored(sandbox: Sandbox, messages: Messages, beside: Any, text: str) -> tuple[Anchoring, Anchored]:
    """Render a conversation with anchors, in the first placing that the template does not notice."""
    for place in (_at_the_end, _before_last_tags, None):
        anchoring = Anchoring(sandbox, messages, beside, text, place)
        try:
            found = anchoring.rendered()
        except TemplateRunaway:
            raise
        except TemplateFault:
            continue
        if found.text == text:
            if loss := next(_left_out(anchoring, found), None):
                raise TemplateFault(loss)
            return anchoring, found
    raise TemplateFault("gives another text each time" if not sandbox.marked else "changes what its marks enclose")
