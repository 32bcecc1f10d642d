"""The stretches of a rendered text that the model would write itself. Where they are in doubt, it is a fault."""

from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from tokenmill.chat.anchors import CONTENT, Anchor, Anchored, Anchoring
from tokenmill.chat.conversation import PartlyTrained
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
    if stretch.reply == 0:  # no template prompts for a reply to nothing
        return turns.after_first_header(text)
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


def derived_spans(turns: Turns, anchoring: Anchoring, found: Anchored, trained: list[int]) -> list[int]:
    """Return the starts and ends of the `trained` replies, in turn."""
    messages = anchoring.messages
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
        if stretch.reply in trained:
            edges += start, end
    return edges


def _marked_replies(messages: list[Any], anchors: list[Anchor], start: int, end: int) -> set[int]:
    """Return the replies that a marked span belongs to: those in it, else the one just before it, else the next."""
    replies = [index for index, each in enumerate(messages) if each["role"] == "assistant"]
    inside = {each.message for each in anchors if start < each.at <= end}
    before = max((each.message for each in anchors if each.at <= start), default=-1)
    if inside & set(replies) or (not inside and before in replies):
        return inside & set(replies) or {before}
    return set([index for index in replies if index > before][:1])


def marked_spans(anchoring: Anchoring, found: Anchored, trained: list[int]) -> list[int]:
    """Return the spans that `{% generation %}` marks in the `trained` replies."""
    spans = [span for span in list(pairwise(found.marks))[::2] if span[0] < span[1]]
    if some_only := len(trained) < sum(each["role"] == "assistant" for each in anchoring.messages):
        owners = [_marked_replies(anchoring.messages, found.anchors, *span) for span in spans]
        if not found.anchors or any(own & set(trained) and own - set(trained) for own in owners):
            raise TemplateFault("does not keep the replies that are trained apart from the others")
        spans = [span for span, own in zip(spans, owners, strict=True) if own & set(trained)]
    if not spans:
        raise TemplateFault(f"marks nothing{' of the trained replies' * some_only} with {{% generation %}}")
    return [edge for span in spans for edge in span]


def without_untrained_parts(edges: list[int], messages: list[Any], found: Anchored, text: str) -> list[int]:
    """Cut out of the trained spans the parts of replies whose flags are off."""
    spans = list(pairwise(edges))[::2]
    for index, message in enumerate(messages):
        if not isinstance(content := message["content"], PartlyTrained):
            continue
        anchor = next((each for each in found.anchors if (each.message, each.call) == (index, CONTENT)), None)
        before = content[: len(content) - len(anchor.rest)] if anchor else content
        if not anchor or not text.endswith(before.lstrip(), 0, anchor.at):
            raise TemplateFault(f"rewrites message {index}, so that its untrained parts cannot be found")
        first = anchor.at - len(before if text.endswith(before, 0, anchor.at) else before.lstrip())
        last = anchor.at + len(anchor.rest if text.startswith(anchor.rest, anchor.at) else anchor.rest.rstrip())
        at = anchor.at - len(before)
        for part, is_trained in content.parts:
            low, high, at = max(at, first), min(at + len(part), last), at + len(part)
            if not is_trained and low < high:
                halves = [half for start, end in spans for half in ((start, min(end, low)), (max(start, high), end))]
                spans = [(start, end) for start, end in halves if start < end]
    return [edge for span in spans for edge in span]
