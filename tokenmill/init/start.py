"""Write a first recipe for some files, and correct it by a trial build in a scratch folder."""

import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from glob import has_magic
from itertools import count
from pathlib import Path
from typing import Any

from tokenmill.chat.template import NoTemplate, resolve_template
from tokenmill.errors import TokenmillError, redact
from tokenmill.format.manifest import SourceRecord
from tokenmill.format.text import plural
from tokenmill.init.columns import REPLIES_ONLY, guess_of
from tokenmill.init.draft import Draft, DraftSource, recipe_text, some
from tokenmill.init.files import ending, family, file_sources
from tokenmill.inputs.folders import HELD_OUT, TRAINING, is_held_out, is_note
from tokenmill.inputs.hub import commit_of, list_hub, offered
from tokenmill.inputs.units import kind_of
from tokenmill.plan.make import make_plan
from tokenmill.plan.plan import Options, TrialOptions
from tokenmill.plan.warnings import BuildWarning
from tokenmill.recipe.model import Input, TokenizerChoice
from tokenmill.run.estimate import estimate
from tokenmill.run.status import Result
from tokenmill.storage.location import Location, home, is_url
from tokenmill.tokenizer.resolve import BYTES, resolve_tokenizer

#: Inputs of up to this many stored bytes are built whole. Of larger ones, the trial is a smoke build.
WHOLE_BYTES = 8 << 20
#: With this many documents in each source, the default share of validation is sure to get some of each.
MANY_DOCUMENTS = 4000
#: A source with fewer has none to spare.
FEW_DOCUMENTS = 20
_ANY_NUMBER = 10**12

Builder = Callable[[dict[str, Any], Options], Result]


def _rounded(number: float) -> int:
    return max(int(float(f"{number:.1g}")), 1)


def _settled(source: DraftSource, record: SourceRecord, warnings: list[BuildWarning], scale: float) -> DraftSource:
    """Add the keys that a trial build showed to be needed.

    `scale` is how many times the trial's rows the whole source has.
    """
    keys, comments = dict(source.keys), list(source.comments)
    if bad := record["dropped"].get("bad_row"):
        keys["on_bad_row"] = "skip"
        if (allowed := bad if scale == 1 else 2 * _rounded(bad * scale)) > source.source.max_bad_rows:
            keys["max_bad_rows"] = allowed
        comments.append(
            f"{bad:,} of {plural(record['rows_read'], 'row')} tried cannot be read: {record['bad_rows'][0]}."
        )
    for warning in warnings:
        if warning.code == "special-tokens":
            keys["special_tokens"] = "text"
            comments.append("Its text spells special tokens, which stay text. parse would make them the tokens.")
        else:
            keys["accept"] = sorted({*keys.get("accept", []), warning.code})
            comments.append(f"Check this: {warning.text}")
    return replace(source, keys=keys, comments=comments)


def _validations(documents: dict[str, float], tokens: dict[str, int]) -> Iterator[dict[str, Any]]:
    """Yield the `validation` keys to try, best first. A share of a few documents may come to none."""
    if min(documents.values()) >= MANY_DOCUMENTS:
        yield {}
    counts = {name: _rounded(tokens[name] / 200) for name, each in documents.items() if each >= FEW_DOCUMENTS}
    if counts:
        yield {"validation": counts}


def tried(draft: Draft, build: Builder) -> Draft:
    """Correct a draft by a trial build. Raise what the build raises, where no key can settle it."""
    lenient = replace(draft, keys=draft.keys | {"validation": 0}).recipe(on_bad_row="skip", max_bad_rows=_ANY_NUMBER)
    plan = make_plan(lenient, TrialOptions(), for_writing=False)
    sizes = [unit.size or WHOLE_BYTES + 1 for inputs in plan.sources.values() for unit in inputs.units]
    whole = sum(sizes) <= WHOLE_BYTES

    def trial(recipe: dict[str, Any]) -> Result:
        with tempfile.TemporaryDirectory() as scratch:
            return build(recipe, TrialOptions(output=f"{scratch}/trial", smoke=not whole))

    try:
        result = trial(lenient)
    except TokenmillError:
        trial(draft.recipe())  # if its rows were all bad, this says why
        raise
    records, warnings, estimates = result.manifest["sources"], result.warnings, estimate(plan).sources
    sources, documents, tokens = [], {}, {}
    for source in draft.sources:
        record, available = records[name := source.name], estimates[name].available
        delivered, kept = max(record["delivered"]["train"], 1), record["kept"]["train"]
        tokens[name] = max(available or 0, delivered)
        documents[name] = kept * tokens[name] / delivered
        scale = 1 if whole else max(documents[name] / max(record["rows_read"], 1), 1.5)
        own = [each for each in warnings if each.source == name]
        sources.append(replace(_settled(source, record, own, scale), tokens=available))
    general = [each for each in warnings if not each.source]
    accepted = {"accept": sorted({each.code for each in general})} if general else {}
    draft = Draft(draft.keys | accepted, sources, draft.comments + [f"Check this: {each.text}" for each in general])

    for keys in _validations(documents, tokens):
        candidate = replace(draft, keys=draft.keys | keys)
        with suppress(TokenmillError):
            if not trial(candidate.recipe()).warnings:
                return candidate
    comment = "There are too few documents to hold any out for validation."
    return Draft(draft.keys | {"validation": 0}, draft.sources, [*draft.comments, comment])


def hub_source(repo: str, name: str) -> DraftSource:
    commit = commit_of(repo, None)
    configs, splits = offered(repo, commit)
    split = min(splits, key=lambda each: (each != "train", not TRAINING.search(each.lower()), is_held_out(each)))
    file = list_hub(Input(hub=repo, config=configs[:1], revision=commit), [split], home()).files[0]
    if (guess := guess_of(file)).fault:
        raise TokenmillError(guess.fault)

    keys: dict[str, Any] = {"hub": repo}
    comments = [guess.comment] if guess.comment else []
    if configs[1:]:
        keys["config"] = configs[0]
        comments.append(f"Other configs: {some(configs[1:], 20)}. config may list several.")
    if split != "train":
        keys["split"] = split
    if others := [each for each in splits if each != split]:
        comments.append(f"Other splits, left out: {some(others, 20)}.")
    elif is_held_out(split):
        comments.append(f"Its only split is {split}, which may be meant for evaluation.")
    if file.option("by_line"):
        keys["separator"] = "\n"
        comments.append("Each line is a document, as on the Hub. If not, set separator to what lies between them.")
    return DraftSource(name, keys | guess.keys, comments)


TEXT_TOKENIZER = "openai-community/gpt2"
CHAT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: More numbered files than this came from the shell's own glob, and are one source.
FEW_FILES = 4
ROW_TOKENS = 2048
_HUB_NAME = re.compile(r"(hf://datasets/|https://huggingface\.co/datasets/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)/?")


def _hub_name(typed: str) -> str | None:
    """Return the Hub dataset that was typed, or None for what is on the disk or looks like a slip in a path."""
    if not (match := _HUB_NAME.fullmatch(typed)):
        return None
    is_path = os.path.lexists(typed) or kind_of(typed)[0] not in (None, "text") or typed.endswith(".txt")
    return None if is_path and not match[1] else match["repo"]


def _stem(typed: str) -> str:
    """Return a path's last step that is no pattern, with no extension."""
    steps = redact(typed if is_url(typed) else Location.of(typed).url).rstrip("/").split("/")
    leaf = steps[-1] if os.path.lexists(typed) else next(step for step in reversed(steps) if not has_magic(step))
    return leaf.removesuffix(ending(leaf)) if kind_of(leaf)[0] else leaf


def _without_strays(inputs: list[str]) -> tuple[list[str], list[str]]:
    """Leave out the stray files that `data/*` names. A held-out file that stands alone was meant."""
    has_training = any(TRAINING.search(_stem(each).lower()) for each in inputs)
    local = [each for each in inputs if os.path.lexists(each)]
    held = [each for each in local if (is_held_out if has_training else HELD_OUT.fullmatch)(_stem(each).lower())]
    left = {"held-out files": held, "notes": [each for each in local if is_note(each) and os.path.isfile(each)]}
    if not (kept := [each for each in inputs if not any(each in own for own in left.values())]):
        return inputs, []
    return kept, [f"Left out, as {why}: {some(own)}." for why, own in left.items() if own]


def draft_sources(typed: Sequence[str], recipe: Location) -> list[DraftSource]:
    """Draft the sources of one input, or of numbered files that are read alike."""
    if not (repo := _hub_name(typed[0])):
        name = _stem(typed[0]) if len(typed) == 1 else re.split(r"\d", _stem(typed[0]))[0]
        return file_sources(typed, name, recipe)
    try:
        return [hub_source(repo, repo.rpartition("/")[2])]
    except TokenmillError as error:
        raise error.reworded(
            f"{typed[0]} is no file or folder here, so it was taken for a Hub dataset: {error}"
        ) from None


def _together(inputs: list[str]) -> list[list[str]]:
    families: dict[str, list[str]] = defaultdict(list)
    for each in inputs:
        families[family(each) if os.path.isfile(each) else each].append(each)
    return [group for own in families.values() for group in ([own] if own[FEW_FILES:] else [[each] for each in own])]


def _free(name: str, is_taken: Callable[[str], bool]) -> str:
    plain = re.sub(r"[^\w-]+", "_", name).strip("_-")[:40] or "data"
    return next(each for number in count(1) if not is_taken(each := plain if number == 1 else f"{plain}_{number}"))


def _tokenizer(named: str | None, has_chat: bool) -> tuple[dict[str, Any], list[str]]:
    """Draft the tokenizer, with the keys that settle its warnings."""
    path = named or (CHAT_TOKENIZER if has_chat else TEXT_TOKENIZER)
    try:
        tokenizer = resolve_tokenizer(TokenizerChoice(path=path), os.getcwd())
    except TokenmillError as error:
        if named:
            raise
        if has_chat:
            raise error.reworded(
                f"{error} Conversations need one with a chat template: name it with --tokenizer."
            ) from None
        return {"tokenizer": {"path": BYTES}}, [f"A token is a byte here, since {path} could not be downloaded."]
    keys = {"tokenizer": {"path": path}}
    advice = "Any tokenizer with a chat template will do. This one's has no tool calls: init --tokenizer names another."
    comments = [advice] if has_chat and not named else []
    return keys | ({"dtype": "uint32"} if tokenizer.dtype == "uint32" else {}), comments


def _has_template(path: str) -> bool:
    choice = TokenizerChoice(path=path)
    with suppress(NoTemplate):
        return bool(resolve_template(choice, os.getcwd(), resolve_tokenizer(choice, os.getcwd())))
    return False


def _without_template(draft: DraftSource) -> DraftSource:
    """Read a prompt and its reply as plain text. Whatever else a conversation has needs a template."""
    source = draft.source
    if not source.assistant or source.system or source.history:
        return draft
    keys = {key: value for key, value in draft.keys.items() if key not in ("user", "assistant")}
    comment = f"Trained whole, since the tokenizer has no chat template. With one, only {source.assistant} would be."
    comments = [comment, *(each.removeprefix(REPLIES_ONLY).strip() for each in draft.comments)]
    return replace(draft, keys=keys | {"text": [*source.user, source.assistant]}, comments=list(filter(None, comments)))


def write_recipe(
    inputs: Sequence[str], to: str, tokenizer: str | None, build: Builder, tell: Callable[[str], object]
) -> str:
    """Write a recipe for the inputs, and return its text. `tell` hears what is being done."""
    recipe = Location.of(to)
    if not recipe.is_local:
        raise TokenmillError(f"--to takes a local file, not {recipe}. Write the recipe here, and copy it there.")
    taken = TokenmillError(f"{to} already exists, and init replaces nothing. Name another file with --to.")
    if os.path.lexists(recipe.url):
        raise taken
    kept, comments = _without_strays(list(dict.fromkeys(inputs)))
    sources: dict[str, DraftSource] = {}
    for typed in _together(kept):
        tell(f"Looking at {redact(typed[0])}")
        for source in draft_sources(typed, recipe):
            name = _free(source.name, sources.__contains__)
            sources[name] = replace(source, name=name)

    tell("Opening the tokenizer")
    keys, said = _tokenizer(tokenizer, any(each.source.templated for each in sources.values()))
    if tokenizer and not _has_template(tokenizer):
        sources = {name: _without_template(each) for name, each in sources.items()}
    if len(sources) > 1:
        keys["stages"] = "mixed"
    if any(each.source.masked for each in sources.values()):
        keys["packing"] = {"best_fit": ROW_TOKENS}
        said.append("Set best_fit to the seq_len that you train with. A document that fits a row is not cut.")
    tell("Trying the recipe")
    draft = Draft(keys, list(sources.values()), said + comments)
    try:
        draft = tried(draft, build)
    except TokenmillError as error:
        shown = recipe_text(draft, recipe.parent.url).rstrip()
        raise error.reworded(f"{error}\n{to} was not written. To mend it by hand, start from:\n\n{shown}") from None
    output = _free(Path(recipe.url).stem, lambda name: os.path.lexists(f"{recipe.parent.url}/out/{name}"))
    text = recipe_text(replace(draft, keys=keys | {"output": f"out/{output}"} | draft.keys), recipe.parent.url)
    os.makedirs(recipe.parent.url, exist_ok=True)
    try:
        with open(recipe.url, "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise taken from None
    return text
