"""A warning for a source whose documents an earlier build would no longer know."""

from collections.abc import Iterator

from tokenmill.format.manifest import Manifest
from tokenmill.plan.plan import Plan
from tokenmill.plan.warnings.warning import Surprise, accepting
from tokenmill.recipe.model import Source
from tokenmill.storage.location import Location

#: The keys that give the same row other tokens.
_OF_TOKENS = ("text", "separator", "encoding", "quotes", "messages", "prompt", "completion", "redact")


def _changes(plan: Plan, manifest: Manifest, name: str) -> Iterator[str]:
    now = plan.recipe.sources[name]
    then = Source.model_construct(**manifest["recipe"]["sources"][name])
    for key in _OF_TOKENS:
        if getattr(then, key) != getattr(now, key) and (key != "text" or (then.text and now.text)):
            yield key
    if (then.special_tokens == "parse") != (now.special_tokens == "parse"):
        yield "special_tokens"
    code = plan.code[name].sha256 if name in plan.code else None
    if code != manifest["sources"][name].get("code") or (code and then.map != now.map):
        yield "map"
    theirs = manifest.get("chat_template")
    if now.messages and plan.template and theirs and theirs["sha256"] != plan.template.sha256:
        yield "chat_template"


def of_earlier(plan: Plan) -> Iterator[Surprise]:
    for earlier in {each.url: each for each in (plan.splits_from, plan.after) if each}.values():
        for name in (name for name in plan.sources if name in earlier.manifest["sources"]):
            if keys := ", ".join(_changes(plan, earlier.manifest, name)):
                yield accepting(
                    "changed-text",
                    name,
                    f'source "{name}" has another {keys} than in {Location(earlier.url)}. Documents are known by their '
                    "tokens, so one that now reads differently is trained on, even if it was served or held out.",
                )
