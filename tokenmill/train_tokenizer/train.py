"""From a recipe to a tokenizer's folder."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from tokenmill.errors import TokenmillError
from tokenmill.filters.decontaminate import read_evaluations
from tokenmill.format.text import plural, size
from tokenmill.inputs.files import scratch_file
from tokenmill.plan.make import make_plan
from tokenmill.plan.plan import Options, Plan
from tokenmill.plan.warnings import plan_warnings
from tokenmill.recipe.load import RecipeLike
from tokenmill.recipe.model import TokenizerChoice
from tokenmill.storage.location import Location
from tokenmill.tokenizer.config import FILE
from tokenmill.tokenizer.reference import Reference, plain_definition
from tokenmill.tokenizer.resolve import BYTES, resolve_tokenizer
from tokenmill.train_tokenizer.sample import Tell, TextSample, draw_sample
from tokenmill.train_tokenizer.trainer import (
    MOST_BYTES,
    check_folder,
    check_installed,
    check_special,
    learn_merges,
    tokenizer_files,
    write_folder,
)

EOS = "<|endoftext|>"
MOST_ENTRIES = 1 << 20


@dataclass(frozen=True)
class VocabularyRequest:
    vocab_size: int
    folder: Location
    sample_bytes: int
    specials: Sequence[str] = ()
    overwrite: bool = False


class Compression(NamedTuple):
    trained_bytes: int
    unseen_bytes: int
    unseen_tokens: int


@dataclass(frozen=True)
class TrainedVocabulary:
    sources: dict[str, Compression]
    specials: dict[str, int]  # their ids, the EOS first
    limited_by: str | None
    warnings: list[str]
    is_new: bool  # or else the folder already held it
    path: str | None  # by which the recipe would name the folder; None if it does


def _is_named(plan: Plan, folder: Location) -> bool:
    path = plan.recipe.tokenizer.path
    return path.lower() != BYTES and Location.of(path, plan.loaded.folder) in (folder, folder / FILE)


def _seen_from_recipe(plan: Plan, folder: Location) -> str:
    is_near = folder.is_local and Location(plan.loaded.folder).is_local
    path = os.path.relpath(folder.url, plan.loaded.folder) if is_near else str(folder)
    return f"./{path}" if path.lower() == BYTES else path


def text_plan(recipe: RecipeLike, options: Options) -> Plan:
    plan = make_plan(recipe, options, for_writing=False, text_only=True)
    sets = zip(plan.recipe.decontaminate, plan.evaluations, strict=True)
    listed = [(given, inputs.units, inputs.revision) for given, inputs in sets]
    return replace(plan, evaluation_sets=read_evaluations(listed, plan.loaded.pinned)) if listed else plan


def _specials(plan: Plan, request: VocabularyRequest) -> list[str]:
    """List the special tokens, the EOS first.

    A recipe that names the folder may name an EOS and a BOS in it as well.
    """
    choice = plan.recipe.tokenizer
    eos, bos = (
        [token] if _is_named(plan, request.folder) and isinstance(token, str) and not token.isdecimal() else []
        for token in (choice.eos, choice.bos)
    )
    specials = list(dict.fromkeys([*(eos or [EOS]), *bos, *request.specials]))
    for token in specials:
        check_special(token)
    if not 256 + len(specials) <= request.vocab_size <= MOST_ENTRIES:
        raise TokenmillError(
            f"--vocab-size is {request.vocab_size:,}. Give from {256 + len(specials)}, which holds the 256 bytes and "
            f"{plural(len(specials), 'special token')}, to {MOST_ENTRIES:,}."
        )
    return specials


def _too_little(sample: TextSample, asked: int, reached: int) -> TokenmillError:
    if sample.limited_by:
        more = f'add text to source "{sample.limited_by}", whose share of the mix limits the sample'
    else:
        more = "raise --sample" if sample.is_full else "add text"
    return TokenmillError(
        f"too little text: the vocabulary could reach {reached} entries, not {asked}, from a sample of "
        f"{size(sample.trained_bytes)}. Pass --vocab-size {reached} or less, or {more}."
    )


def _compression(plan: Plan, sample: TextSample, definition: bytes, eos: int) -> dict[str, Compression]:
    tokenizer = resolve_tokenizer(TokenizerChoice(path="that was trained", eos=eos), "", definition)
    reference = cache(lambda parse_specials: Reference(tokenizer, plain_definition(tokenizer, parse_specials)))
    return {
        name: Compression(
            each.trained_bytes,
            sum(len(text.encode()) for text in each.unseen),
            len(reference(plan.recipe.sources[name].special_tokens == "parse").encode(each.unseen).tokens),
        )
        for name, each in sample.sources.items()
    }


def train_vocabulary(recipe: RecipeLike, request: VocabularyRequest, options: Options, tell: Tell) -> TrainedVocabulary:
    check_installed()
    check_folder(request.folder, request.vocab_size, request.overwrite)
    tell("Listing the inputs", 0, None)
    plan = text_plan(recipe, options)
    specials = _specials(plan, request)
    wanted = request.vocab_size - 256 - len(specials)
    with scratch_file() as file:
        sample = draw_sample(plan, min(request.sample_bytes, MOST_BYTES), specials, file, tell)
        tell(f"Learning {plural(wanted, 'merge')} from {size(sample.trained_bytes)}", 0, None)
        merges, pattern = learn_merges(file, wanted)
    if len(merges) < wanted:
        raise _too_little(sample, request.vocab_size, request.vocab_size - wanted + len(merges))
    tell("Measuring on unseen text", 0, None)
    files, warnings = tokenizer_files(merges, specials, pattern), list(map(str, plan_warnings(plan)))
    if sample.is_full and request.sample_bytes > MOST_BYTES:
        warnings.append(f"the sample stops at the limit of {size(MOST_BYTES)}.")
    return TrainedVocabulary(
        sources=_compression(plan, sample, files[FILE], 256 + wanted),
        specials={token: id_ for id_, token in enumerate(specials, 256 + wanted)},
        limited_by=sample.limited_by,
        warnings=warnings,
        is_new=write_folder(request.folder, files, request.overwrite),
        path=None if _is_named(plan, request.folder) else _seen_from_recipe(plan, request.folder),
    )
