"""Find the stretches of a rendered text that the model would write itself. Where they are in doubt, it is a fault."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from tokenmill.chat.anchors import CONTENT, TAG, Anchor, Anchored, Anchoring, first_rendering
from tokenmill.chat.conversation import Conversation, NoContent, PartlyTrained
from tokenmill.chat.sandbox import Sandbox, TemplateFault, TemplateRunaway

ASKED, ANSWERED, FOLLOWING, ARGUMENT = "Quorvel asks", "Brindlow answers", "Tessamir follows", "Oslovane"
TOOL_NAME = "find_weather"
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": TOOL_NAME,
            "description": "Gives the weather.",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "Where."}},
                "required": ["city"],
            },
        },
    }
]

_THINKING = r"(?:[<\[◁][^\s<>]{0,20}?(?:think|thought|reason|channel)[^\s<>]{0,20}?[>\]▷]|thought)"
#: What a prompt may write ahead for the model, and a rendered reply may lack.
_PREFILL = re.compile(rf"(?:\s|{_THINKING})*\Z", re.IGNORECASE)
_PREFILL_WITHIN = 80
_MOST_SOUGHT = 100


def said(role: str, content: str) -> dict[str, Any]:
    if role == "tool":
        return {"role": role, "content": content, "name": TOOL_NAME, "tool_call_id": "call00000"}
    return {"role": role, "content": content}


def calling(calls: int, content: str = NoContent()) -> dict[str, Any]:
    functions = [{"name": TOOL_NAME, "arguments": {"city": ARGUMENT}}] * calls
    listed = [{"id": f"call{n:05}", "type": "function", "function": each} for n, each in enumerate(functions)]
    return said("assistant", content) | {"tool_calls": listed}


class TurnEnding(NamedTuple):
    """What a reply's end-of-turn token may depend on."""

    calls: int  # none, one, or two for more
    speaks: bool
    next_role: str | None


class Turns:
    def __init__(self, sandbox: Sandbox, specials: re.Pattern[str], eos: Collection[str]) -> None:
        """Learn how the template ends a turn.

        `eos` are the spellings of tokens that are known to end a turn or a text.
        """
        self._sandbox, self._eos = sandbox, set(eos)
        self._tag = re.compile(f"{specials.pattern}|{TAG}")
        self._atom = re.compile(rf"{self._tag.pattern}|\w+|.", re.DOTALL)
        self.stop = cache(self._stop)
        asking = self._text([said("user", ASKED), said("assistant", ANSWERED)])
        before, between = asking.partition(ANSWERED)[0].partition(ASKED)[::2]
        self._enders = self._eos | set(self._tag.findall(between)[:1])
        self._in_headers = set(self._tag.findall(before + between))
        #: By role, what follows a message's text in a prompt. Empty if that depends on more than the role.
        self.prompts = self._prompts()
        self.prefills = any(_PREFILL.search(each)[0].strip() for each in self.prompts.values())  # type: ignore[index]
        self._check_prompt(between)

    def _text(self, messages: list[Any], prompt: bool = False) -> str:
        tools = TOOLS if any("tool_calls" in each for each in messages) else None
        handed, text = first_rendering(self._sandbox, Conversation(messages, tools))
        return self._sandbox.render(handed, {"tools": tools}, True) if prompt else text

    def _prompts_after(self, conversations: Iterable[list[Any]]) -> Iterator[str]:
        for messages in conversations:
            try:
                _, found, tail = self._text(messages, prompt=True).rpartition(ASKED)
            except TemplateRunaway:
                raise
            except TemplateFault:
                continue
            if found:
                yield tail

    def _prompts(self) -> dict[str, str]:
        asked, earlier = said("user", ASKED), [said("user", "Hello"), said("assistant", "Yes")]
        called = [earlier[0], calling(1), said("tool", "Rain")]
        contexts: list[list[Any]] = [[], earlier, earlier * 4, [said("system", "Be brief")], [*called, earlier[1]]]
        for sought in self._sandbox.sought[:_MOST_SOUGHT]:
            contexts += [[said("system", sought)], [said("user", sought), said("assistant", sought)]]
        after_user = [[*context, asked] for context in contexts]
        after_user += [[said("user", f"{each} {ASKED}")] for each in self._sandbox.sought[:_MOST_SOUGHT]]
        after_tool = [[*context, *called[:2], said("tool", ASKED)] for context in contexts[:4]]
        found = {"user": set(self._prompts_after(after_user)), "tool": set(self._prompts_after(after_tool))}
        if len(found["user"]) != 1 or len(self._sandbox.sought) > _MOST_SOUGHT:
            return {}
        prompts = {role: tails.pop() for role, tails in found.items() if len(tails) == 1}
        for sought in filter(str.strip, self._sandbox.sought):
            with suppress(TemplateFault):
                if not self._text([said("user", f"{ASKED} {sought}")], prompt=True).endswith(prompts["user"]):
                    return {}
        return prompts

    def _check_prompt(self, between: str) -> None:
        bare, prompt = (self._text([said("user", ASKED)], each).rpartition(ASKED)[2] for each in (False, True))
        if (start := self.after_prompt(prompt, between, 0)) is None:
            raise TemplateFault(f"prompts for a reply with {prompt[-80:]!r}, but writes {between[-80:]!r} before one")
        self._header = prompt[len(bare) :] if prompt.startswith(bare) else ""
        header = _PREFILL.sub("", between[start:])
        if header and bare == prompt:
            raise TemplateFault(f"has no generation prompt to show whether the model writes {header[:80]!r} itself")

    def after_first_header(self, text: str) -> int | None:
        """Return where the model takes over in a conversation that it opens."""
        header = _PREFILL.sub("", self._header)
        return self.after_prompt(self._header, text, text.find(header)) if header and header in text else None

    def after_prompt(self, prompt: str, text: str, at: int) -> int | None:
        """Return where the model takes over, if the text goes on from `at` as the end of this prompt does."""
        if text.startswith(prompt, at):
            return at + len(prompt)
        prefill = _PREFILL.search(prompt, max(len(prompt) - _PREFILL_WITHIN, 0))
        assert prefill
        if not text.startswith(prompt[: prefill.start()], at):
            return None
        at += prefill.start()
        for atom in self._atom.findall(prefill[0]):
            if not text.startswith(atom, at):
                break
            at += len(atom)
        return at

    def _after(self, ending: TurnEnding) -> str:
        """Return what the template writes from the end of such a reply's own text to the next message's."""
        reply = said("assistant", ANSWERED)
        if ending.calls:
            reply = calling(ending.calls, ANSWERED) if ending.speaks else calling(ending.calls)
        following = [said(ending.next_role, FOLLOWING)] if ending.next_role else []
        text = self._text([said("user", ASKED), reply, *following]).partition(ASKED)[2]
        own, found, _ = text.partition(FOLLOWING)
        _, shown, after = own.rpartition(ARGUMENT if ending.calls else ANSWERED)
        if not shown or bool(found) != bool(following):
            raise TemplateFault(f"does not show where a reply ends before a message of the role {ending.next_role}")
        return after

    def _stop(self, ending: TurnEnding) -> str:
        """Find the end-of-turn token. It is empty where the text ends, or the next reply goes on, with none."""
        after, as_last = self._after(ending), self._after(ending._replace(next_role=None)).rstrip()
        own = len(as_last) if after.startswith(as_last) else 0
        tags = list(self._tag.finditer(after))
        if ender := next((tag for tag in tags if tag[0] in self._enders), None):
            end, closes = ender.end(), self._after(TurnEnding(0, True, "user"))
            for tag in tags[tags.index(ender) + 1 :] if ender[0] not in self._eos else ():
                fits = tag.start() == end and tag.end() <= own and after[ender.start() : tag.end()] in closes
                if fits and tag[0] not in self._in_headers | self._eos:
                    end = tag.end()
            return after[ender.start() : end]
        if not self._after(TurnEnding(0, True, None)).strip():  # only the next role's marker ends a turn
            marker = next((tag for tag in tags if tag.start() >= own), None)
            if marker and not after[own : marker.start()].strip():
                return marker[0]
            if ending.next_role is None:
                return ""
        elif closing := [tag[0] for tag in tags if tag.end() <= own and tag[0] not in self._in_headers]:
            return closing[-1] if ending.calls or ending.next_role else self._last_stop(closing)
        elif tags and not ending.calls:
            return tags[0][0]
        elif own and not ending.calls:
            return as_last.strip()
        if ending.next_role == "assistant" and not after.strip():
            return ""
        raise TemplateFault(f"ends a reply with no end-of-turn token, only with {after[:80]!r}")

    def _last_stop(self, closing: list[str]) -> str:
        """Find the token that ends the last reply.

        After the last reply's end-of-turn token, a template may close the whole text.
        """
        usual = self.stop(TurnEnding(0, True, "user"))
        return usual if usual in closing else closing[-1]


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
