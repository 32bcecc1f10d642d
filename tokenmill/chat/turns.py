"""Learn from small conversations how an unmarked template prompts for a reply, and with what token it ends one."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from tokenmill.chat.anchors import TAG, first_rendering
from tokenmill.chat.conversation import Conversation, NoContent
from tokenmill.chat.meter import TemplateFault, TemplateRunaway
from tokenmill.chat.sandbox import Sandbox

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
        """What the template writes from the end of such a reply's own text to the next message's."""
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
        """The end-of-turn token. It is empty where the text ends, or the next reply goes on, with none."""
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
