"""Conversations into text, with the stretches that are trained and the special tokens that are only spelled."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate
from operator import itemgetter
from threading import Lock
from typing import Any, NamedTuple

from tokenmill.chat.anchors import CONTENT, Anchored, Messages, anchored, first_rendering
from tokenmill.chat.conversation import Conversation
from tokenmill.chat.sandbox import NO_MARKS, Meter, Sandbox, TemplateFault, TemplateRunaway
from tokenmill.chat.spans import (
    ANSWERED,
    ASKED,
    TOOLS,
    Turns,
    calling,
    derived_spans,
    marked_spans,
    said,
    without_untrained_parts,
)
from tokenmill.chat.template import ChatTemplate
from tokenmill.concurrency import check_stop
from tokenmill.errors import TokenmillError
from tokenmill.tokenizer.resolve import Tokenizer
from tokenmill.tokenizer.specials import specials_of

NO_REPLY = "no_reply"
#: Each takes a while to stop, so a template that runs away on more rows of a batch than this stops the build.
MOST_RUNAWAYS = 8

_FORMS_KEPT = 1024
_LONGEST_FORM = 256
_BLANK = "Blank{}Vexholm"
_BLANKS = re.compile(r"Blank(\d+)Vexholm")
_MARKS = ("\ufdd0", "\ufdd1")
#: Cuneiform: printable, caseless and no space, so that a template treats it as it would the character it replaces.
_DISGUISES_FROM = 0x12000
_role, _content = itemgetter("role"), itemgetter("content")


class Rendered(NamedTuple):
    text: str
    edges: Sequence[int]  # in characters, where the trained stretches start and end, in turn
    specials: int | None  # how many the template wrote. None where there is no template
    spelled: frozenset[int] = frozenset()  # where the others start, which stay text


class _Form(NamedTuple):
    """How the template renders plain messages of certain roles, with a blank for each content."""

    pattern: str  # for the % operator
    with_marks: str
    order: list[int]  # the message that fills each blank
    edges: list[tuple[int, int]]  # the characters of the pattern before it, and the blanks
    leading: list[int]  # the messages that a trained stretch starts with
    specials: int


def _mapped(value: Any, change: Any) -> Any:
    if isinstance(value, dict):
        return {change(key): _mapped(inner, change) for key, inner in value.items()}
    if isinstance(value, list):
        return [_mapped(inner, change) for inner in value]
    return change(value) if isinstance(value, str) else value


class Renderer:
    """Renders conversations and finds their trained spans. For one thread at a time. Raises TemplateFault."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer, train_on: str) -> None:
        self._template, self._train_on, self._specials = template, train_on, specials_of(tokenizer)
        self._disguises = {each: chr(_DISGUISES_FROM + n) for n, each in enumerate(self._specials.initials)}
        self._form = lru_cache(_FORMS_KEPT)(self._new_form)
        self._meter = Meter(len(template.text))
        self.sandbox = sandbox = Sandbox(template.text, template.variables, self._meter)
        self._meter.allow(1 << 12, 1 << 6)
        sandbox.wants_parts = self._wants_parts()
        self._turns = None
        if not sandbox.marked and train_on != "all":
            self._turns = Turns(sandbox, self._specials.pattern, [template.variables.get("eos_token", "")])
        self._marks = _MARKS if sandbox.marked and train_on != "all" else NO_MARKS
        self._fills_forms = bool(self._turns.prompts) if self._turns else not sandbox.reads_its_marks

    def _wants_parts(self) -> bool:
        """Tell whether the template reads a content only as a list of parts, as a vision model's may."""
        faults = []
        for self.sandbox.wants_parts in (False, True):
            try:
                text = self.sandbox.render([said("user", ASKED), said("assistant", ANSWERED)], None)
                if lacking := [name for name, each in (("user", ASKED), ("assistant", ANSWERED)) if each not in text]:
                    raise TemplateFault(f"does not write what the {lacking[0]} says as it was said")
                if "'type': 'text'" not in text:
                    return self.sandbox.wants_parts
            except TemplateRunaway:
                raise
            except TemplateFault as fault:
                faults.append(fault)
        raise faults[0]

    def render(self, conversation: Conversation) -> Rendered:
        messages = conversation.messages
        is_plain = (
            conversation[1:] == (None, None, ())
            and sum(map(len, messages)) == 2 * len(messages) <= 2 * _LONGEST_FORM
            and all(type(text) is str and text and not text.isspace() for text in map(_content, messages))
        )
        form = self._form(tuple(map(_role, messages))) if is_plain and self._fills_forms else None
        return (form and self._filled(form, messages)) or self.traced(conversation)

    def _new_form(self, roles: tuple[str, ...]) -> _Form | None:
        blanks = [{"role": role, "content": _BLANK.format(index)} for index, role in enumerate(roles)]
        try:
            text, edges, specials, spelled = self.traced(Conversation(blanks))
            with_marks = self.sandbox.render(blanks, None, marks=self._marks)
        except TemplateRunaway:
            raise
        except TemplateFault:
            return None
        found = list(_BLANKS.finditer(text))
        if spelled or any(blank.start() < edge < blank.end() for blank in found for edge in edges):
            return None
        before = [[len(blank[0]) for blank in found if blank.end() <= edge] for edge in edges]
        pattern, with_marks = (_BLANKS.sub("%s", each.replace("%", "%%")) for each in (text, with_marks))
        return _Form(
            pattern,
            with_marks,
            [int(blank[1]) for blank in found],
            [(edge - sum(sizes), len(sizes)) for edge, sizes in zip(edges, before, strict=True)],
            [n for n, blank in enumerate(found) if self._turns and self._turns.prefills and blank.start() in edges],
            specials or 0,
        )

    def _filled(self, form: _Form, messages: Messages) -> Rendered | None:
        """Return the rendering if it is just the known form, filled in, which spares further renderings."""
        contents = tuple([messages[index]["content"] for index in form.order])
        self._meter.allow(sum(map(len, contents)), len(messages))
        text = self.sandbox.render(messages, None, False, self._marks)
        if text != form.with_marks % contents:
            contents = tuple(map(str.strip, contents))
            if text != form.with_marks % contents:
                return None
        if self._marks is not NO_MARKS:
            text = form.pattern % contents
        if not all(contents) or len(self._specials.pattern.findall(text)) != form.specials:
            return None
        for blank in form.leading:  # the prompt may write the start of such a reply ahead
            if contents[blank][0] in "<[◁t" or contents[blank][0].isspace():
                return None
        filled = [0, *accumulate(map(len, contents))]
        return Rendered(text, [own + filled[blanks] for own, blanks in form.edges], form.specials)

    def _disguised(self, text: str) -> str:
        return self._specials.pattern.sub(lambda found: self._disguises[found[0][0]] + found[0][1:], text)

    @cached_property
    def _seeing_through(self) -> Sandbox:
        """The template, changed to look for special tokens in their disguise."""
        sandbox = Sandbox(self._template.text, self._template.variables, self._meter, self._disguised)
        sandbox.wants_parts = self.sandbox.wants_parts
        return sandbox

    def _in_disguise(self, messages: Messages, beside: Any, text: str) -> tuple[Sandbox, Messages, Any, str]:
        """Disguise the special tokens that messages spell, and render again: only the template's own then remain."""
        disguised = _mapped([messages, beside], self._disguised)
        if disguised == [messages, beside]:
            return self.sandbox, messages, beside, text
        back = {ord(disguise): initial for initial, disguise in self._disguises.items()}
        for sandbox in (self.sandbox, self._seeing_through):
            hidden = sandbox.render(*disguised)
            if hidden.translate(back) == text.translate(back) and not self._specials.holds_alias(text):
                return sandbox, disguised[0], disguised[1], hidden
        raise TemplateFault("reworks a special token that a message spells, so that it cannot be kept as text")

    def _spelled(self, text: str, found: Anchored) -> tuple[int, frozenset[int]]:
        """Find the special tokens that messages spell, also one that a message begins and the next completes."""
        ends = {anchor.at for anchor in found.anchors if anchor.call == CONTENT}
        specials = list(self._specials.pattern.finditer(text))
        spelled = frozenset(
            each.start()
            for each in specials
            if not found.text.startswith(each[0], each.start())
            or not ends.isdisjoint(range(each.start() + 1, each.end()))
        )
        return len(specials) - len(spelled), spelled

    def traced(self, conversation: Conversation) -> Rendered:
        """Render any conversation, and find its spans by putting anchors in its messages."""
        check_stop()
        self._meter.allow(len(repr(conversation)), len(conversation.messages))
        messages, text = first_rendering(self.sandbox, conversation)
        if not text.isascii() and re.search("[\ud800-\udfff]", text):
            raise TemplateFault("writes half a surrogate pair, which is not text")
        anchoring, found = anchored(*self._in_disguise(messages, conversation.beside, text))
        trained = conversation.trained_replies(self._train_on)
        if self._turns:
            edges = derived_spans(self._turns, anchoring, found, trained)
        elif self._train_on == "all":
            edges = [0, len(text)]
        else:
            edges = marked_spans(anchoring, found, trained)
        edges = without_untrained_parts(edges, conversation.messages, found, text)
        return Rendered(text, edges, *self._spelled(text, found))


def _joined(conversation: Conversation) -> Rendered:
    prompt, completion = map(_content, conversation.messages)
    return Rendered(prompt + completion, (len(prompt), len(prompt) + len(completion)), None)


_rendering = Lock()  # Python runs one thread at a time anyway
_renderer = lru_cache(4)(Renderer)


def render_all(
    conversations: Sequence[Conversation], template: ChatTemplate | None, tokenizer: Tokenizer, train_on: str
) -> tuple[list[Rendered | None], dict[int, str], dict[int, str]]:
    """Render each conversation. Also return, by index, the reasons to drop some and why others are bad rows.

    With no template, each is a prompt and its completion.
    """
    rendered: list[Rendered | None] = [None] * len(conversations)
    dropped, bad, runaways = {}, {}, 0
    with _rendering:
        render = _renderer(template, tokenizer, train_on).render if template else _joined
        for index, conversation in enumerate(conversations):
            try:
                if conversation.trained_replies(train_on):
                    rendered[index] = render(conversation)
                else:
                    dropped[index] = NO_REPLY
            except TemplateFault as fault:
                bad[index] = f"the chat template {fault}. Change the row, or name another chat_template"
                runaways += isinstance(fault, TemplateRunaway)
                if template and runaways > MOST_RUNAWAYS:
                    raise TokenmillError(
                        f"on row after row, the chat template {template.name} {fault}. Name another chat_template."
                    ) from None
    return rendered, dropped, bad


_MARK_IT = (
    "Copy it to a file, put {% generation %} and {% endgeneration %} around each reply and its end-of-turn token, "
    "and name the file as the tokenizer's chat_template."
)
_FIX_IT = "Fix a copy of it, or take another, and name that file as the tokenizer's chat_template."


def _exchanges(*contents: str) -> list[dict[str, str]]:
    return [said(("user", "assistant")[index % 2], content) for index, content in enumerate(contents)]


_ONE = _exchanges("Zarquon asks one", "Vilmary answers one")
_THREE = _ONE + _exchanges("Zarquon asks two", "Vilmary answers two", "Zarquon asks three", "Vilmary answers three")
#: Every template must render these.
_PLAIN = [Conversation(_ONE), Conversation(_THREE), Conversation(_exchanges(*["Vilmary"] * 4))]
#: A template may reject these, as it then will such rows.
_OTHERS = [
    Conversation([said("system", "Zarquon instructs"), *_THREE]),
    Conversation(_THREE[:3]),
    Conversation(_exchanges(" Zarquon é 中 \n", "\n Vilmary é 中 ", "", "Vilmary 😀\n")),
    Conversation([each | {"reasoning_content": "Vilmary ponders"} if n % 2 else each for n, each in enumerate(_THREE)]),
    Conversation([_ONE[0], calling(1), said("tool", "Zarquon reports"), *_THREE[1:]], TOOLS),
]


def _wrongs(conversation: Conversation, rendered: Rendered, train_on: str) -> Iterator[str]:
    """Yield what is wrong with a trial rendering. It goes by the words alone, independently of how spans are found."""
    edges = rendered.edges
    trained = "\0".join(rendered.text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
    replies = [each["content"].strip() for each in conversation.messages if each["role"] == "assistant"]
    if "Zarquon" in trained:
        yield "writes a prompt's text inside a reply"
    if any(reply not in trained for reply in (replies[-1:] if train_on == "last" else replies)):
        yield "does not write a reply between its generation prompt and its end-of-turn token"
    if (
        train_on != "last"
        and conversation is not _PLAIN[-1]
        and trained.count("Vilmary") != rendered.text.count("Vilmary")
    ):
        yield "writes a reply's text outside its turn"


def _try(renderer: Renderer, conversation: Conversation, train_on: str) -> None:
    try:
        rendered = renderer.traced(conversation)
    except TemplateFault as fault:
        if isinstance(fault, TemplateRunaway) or conversation in _PLAIN:
            raise
        return
    if train_on != "all" and not renderer.sandbox.marked:
        for wrong in _wrongs(conversation, rendered, train_on):
            raise TemplateFault(wrong)


def check_template(template: ChatTemplate, tokenizer: Tokenizer, train_on: str) -> None:
    """Try a template on sample conversations.

    It is tried for `train_on: all` first, which needs no spans, so that marks are advised only where they would help.
    """
    for trained in dict.fromkeys(("all", train_on)):
        try:
            renderer = Renderer(template, tokenizer, trained)
            for conversation in (*_PLAIN, *_OTHERS):
                _try(renderer, conversation, trained)
        except TemplateFault as fault:
            advice = _FIX_IT if trained == "all" or isinstance(fault, TemplateRunaway) else _MARK_IT
            raise TokenmillError(
                f"the chat template {template.name} was tried on a short conversation, and {fault}. {advice}"
            ) from None
