"""Try a chat template on small conversations before any row is read, and refuse one whose masks would be wrong."""

from collections.abc import Iterator

from tokenmill.chat.conversation import Conversation
from tokenmill.chat.meter import Runaway, TemplateFault
from tokenmill.chat.render import Rendered, Renderer
from tokenmill.chat.template import ChatTemplate
from tokenmill.chat.turns import TOOLS, calling, said
from tokenmill.errors import TokenmillError
from tokenmill.tokenizer.resolve import Tokenizer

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
    """Judged by the words alone, which is not how the spans were found."""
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
        if isinstance(fault, Runaway) or conversation in _PLAIN:
            raise
        return
    if train_on != "all" and not renderer.sandbox.marked:
        for wrong in _wrongs(conversation, rendered, train_on):
            raise TemplateFault(wrong)


def check_template(template: ChatTemplate, tokenizer: Tokenizer, train_on: str) -> None:
    """First as for `all`, which needs no spans, so that marks are advised only where they would help."""
    for trained in dict.fromkeys(("all", train_on)):
        try:
            renderer = Renderer(template, tokenizer, trained)
            for conversation in (*_PLAIN, *_OTHERS):
                _try(renderer, conversation, trained)
        except TemplateFault as fault:
            advice = _FIX_IT if trained == "all" or isinstance(fault, Runaway) else _MARK_IT
            raise TokenmillError(
                f"the chat template {template.name} was tried on a short conversation, and {fault}. {advice}"
            ) from None
