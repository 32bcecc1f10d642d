"""The stretches of a rendered text that the model would write itself. Where they are in doubt, it is a fault."""

from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from tokenmill.chat.anchors import CONTENT, Anchor, Anchored, Anchoring
from tokenmill.chat.meter import TemplateFault
from tokenmill.chat.turns import TurnEnding, Turns


class _Stretch(NamedTuple):
    """A reply's anchors with no other's among them. A template may put a tool's result in the middle of a reply."""

    reply: int
    first: int  # among the anchors
    end: int


def _stretches(messages: list[Any], anchors: list[Anchor]) -> Iterator[_Stretch]:
    unanchored = sorted({*range(len(messages))} - {each.message for each in anchors}, reverse=True)
    at = 0
    for index, group in groupby([*(each.message for each in anchors), len(messages)]):
        while unanchored and unanchored[-1] < index:
            yield _Stretch(unanchored.pop(), at, at)
        if index < len(messages):
            yield _Stretch(index, at, at := at + len(list(group)))


def _start(turns: Turns, anchoring: Anchoring, found: Anchored, stretch: _Stretch) -> int | None:
    messages, (text, anchors, _) = anchoring.messages, found
    before = anchors[stretch.first - 1] if stretch.first else None
    if (
        before
        and before.message >= stretch.reply - 1
        and (prompt := turns.prompts.get(messages[before.message]["role"]))
    ):
        for rest in (before.rest, before.rest.rstrip()):
            if text.startswith(rest, before.at) and (start := turns.after_prompt(rest + prompt, text, before.at)):
                return start
    # The real prompt. What lies before its last anchor may be rewritten once more messages follow.
    asked = anchoring.rendered(before=stretch.reply)
    if not asked.text:
        return None
    if before is None:
        return turns.after_prompt(asked.text, text, 0)
    same = [each.at for each in asked.anchors if each[1:] == before[1:]]
    return turns.after_prompt(asked.text[same[-1] :], text, before.at) if same else None


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for inner in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _texts(inner)
    elif isinstance(value, str):
        yield value


def _end(turns: Turns, messages: list[Any], found: Anchored, stretch: _Stretch, start: int) -> int | None:
    text, anchors, message = found.text, found.anchors, messages[stretch.reply]
    last = anchors[stretch.end - 1] if stretch.end > stretch.first else None
    calls = message.get("tool_calls", []) if not last or last.call != CONTENT else []
    after = max(stretch.reply, anchors[stretch.first - 1].message if stretch.first else 0) + 1
    next_role = messages[after]["role"] if after < len(messages) else None
    if not calls and next_role == "tool" and "tool_calls" in message:
        calls = message["tool_calls"]  # its words follow its calls
    stop = turns.stop(TurnEnding(min(len(calls), 2), not calls or bool(message.get("content")), next_role))
    at = max(last.at, start) if last else start
    if last and text.startswith(last.rest.rstrip(), at):
        at += len(last.rest.rstrip())
    if not stop:
        if next_role is None:
            return len(text.rstrip()) if calls or not last else at + len(last.rest) * text.startswith(last.rest, at)
        return at if last and not calls else None
    if any(stop in each for each in _texts(calls[-1:] if last else [*calls, message.get("content", "")])):
        return None
    bound = len(text)
    if stretch.end < len(anchors):
        bound, content = anchors[stretch.end].at, messages[anchors[stretch.end].message].get("content", "").strip()
        bound -= len(content) * text.endswith(content, 0, bound)
    return place + len(stop) if (place := text.find(stop, at, bound)) >= 0 else None


def derived_spans(turns: Turns, anchoring: Anchoring, found: Anchored, only_last: bool) -> list[int]:
    """Starts and ends, in turn."""
    messages, last = anchoring.messages, _last_reply(anchoring)
    edges: list[int] = []
    end, runs_on = 0, False
    for stretch in _stretches(messages, found.anchors):
        if messages[stretch.reply]["role"] != "assistant":
            runs_on = False
            continue
        start = end if runs_on else _start(turns, anchoring, found, stretch)
        own = found.anchors[stretch.first : stretch.end]
        if start is None or start < end or (own and start > own[0].at):
            raise TemplateFault(f"does not write its generation prompt before message {stretch.reply}")
        if not (closed := _end(turns, messages, found, stretch, start)):
            raise TemplateFault(f"does not show where message {stretch.reply} ends")
        end, runs_on = closed, bool(own) and closed == own[-1].at
        if not only_last or stretch.reply == last:
            edges += start, end
    return edges


def _last_reply(anchoring: Anchoring) -> int:
    return max(index for index, each in enumerate(anchoring.messages) if each["role"] == "assistant")


def marked_spans(anchoring: Anchoring, found: Anchored, only_last: bool) -> list[int]:
    """Return the spans that `{% generation %}` marks.

    The last reply's marks are those that end after all the text of the messages before it.
    """
    spans = [span for span in list(pairwise(found.marks))[::2] if span[0] < span[1]]
    if only_last:
        last = _last_reply(anchoring)
        earlier = [each for each in found.anchors if each.message < last]
        replies = [index for index, each in enumerate(anchoring.messages[:last]) if each["role"] == "assistant"]
        after = earlier[-1].at if earlier else 0
        if replies and (not earlier or earlier[-1].message < replies[-1]):
            after = len(asked.text) if found.text.startswith((asked := anchoring.rendered(last)).text) else -1
        spans = [span for span in spans if span[0] >= after >= 0]
    if not spans:
        raise TemplateFault(f"marks nothing{' of the last reply' * only_last} with {{% generation %}}")
    return [edge for span in spans for edge in span]
