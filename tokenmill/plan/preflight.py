"""Run the checks that open files or run code: columns, functions, templates and room to write."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile

from tokenmill.chat.template import ChatTemplate
from tokenmill.concurrency import in_parallel
from tokenmill.errors import TokenmillError, needs_clean
from tokenmill.format.output import Output
from tokenmill.plan.domains import domain_hashes
from tokenmill.plan.modules import UserCode
from tokenmill.plan.plan import Inputs, attempt, sort_column
from tokenmill.plan.side_files import FASTTEXT, SideFile, check_model
from tokenmill.plan.tools import SourceTools, check_pieces_join
from tokenmill.recipe.model import Input, Recipe, Source
from tokenmill.sources.chats import conversation_columns
from tokenmill.sources.read import check_columns, head_of
from tokenmill.sources.reading import Reading
from tokenmill.storage.location import Location
from tokenmill.storage.retry import describe
from tokenmill.storage.sync import TEMPORARY_SUFFIX, owner_name
from tokenmill.tokenizer.resolve import Tokenizer


def column_problems(listed: Sequence[tuple[str, Input, Inputs]], recipe: Recipe) -> list[str]:
    """Check a source's columns. Only the first file is opened: the build may never need the others."""

    def check(entry: tuple[str, Input, Inputs]) -> list[str]:
        label, given, inputs = entry
        found: list[str] = []
        reading = replace(Reading.of(given), score=sort_column(given))
        if isinstance(given, Source):
            reading = reading.with_fields(*filter(None, [given.split_by, given.score.column if given.score else None]))
            if given.shape and inputs.units:
                from tokenmill.plan.token_files import check_source

                attempt(label, partial(check_source, given, inputs, recipe), found)
            elif given.dtype and "tokens" not in inputs.formats:
                found.append(f"{label}: a source's dtype is that of its token files, and it has none. Remove it.")
        if inputs.units and not found:
            attempt(label, partial(check_columns, inputs.units[0].files[0], reading), found)
        return found

    return [problem for found in in_parallel(check, listed, 8) for problem in found]


def holds_messages(source: Source, inputs: Inputs) -> bool:
    """Tell by the first rows whether a source's `prompt` or `completion` is a column of messages."""
    head = head_of(inputs.units[0].files[0], Reading.of(source)) if inputs.units else {}
    named = {name.strip().casefold() for name in Reading.of(source).columns}
    return any(name.strip().casefold() in named for name in conversation_columns(head))


def missing_packages(recipe: Recipe, sources: Mapping[str, Source], inputs: Mapping[str, Inputs]) -> list[str]:
    needs = [("dedup: near", "numba", "")] if recipe.similarity else []
    for name, source in sources.items():
        formats = inputs[name].formats if name in inputs else set()
        extracts = source.extract != "none" and bool(source.extract or "html" in formats)
        asked = {
            ("quality", "numba", ""): source.quality,
            ("language", "pycld2", ""): source.language,
            ("a WARC file", "resiliparse", ""): "warc" in formats,
            ("HTML", "resiliparse", " To keep it as it is, set extract: none."): extracts,
            ("extract: precise", "trafilatura", ""): source.extract == "precise",
            ("a score's model", FASTTEXT, ""): source.score and source.score.model,
        }
        needs += [need for need, is_asked in asked.items() if is_asked]
    lacking = (need for need in dict.fromkeys(needs) if not find_spec(need[1].partition("-")[0]))
    return [str(needs_clean(*need)) for need in lacking]


def tool_problems(
    sources: Mapping[str, Source],
    tools: Mapping[str, SourceTools],
    template: ChatTemplate | None,
    tokenizer: Tokenizer | None,
) -> list[str]:
    """Try what is not ours: the user's functions and models, and the chat template."""
    problems: list[str] = []
    for name, each in tools.items():
        checks: list[Callable[[], object]] = [
            code.load for code in (each.map, each.scorer) if isinstance(code, UserCode)
        ]
        if isinstance(each.scorer, SideFile) and (score := sources[name].score):
            checks.append(partial(check_model, each.scorer, score.label))
        checks += [partial(check_pieces_join, tokenizer)] if each.markers and tokenizer else []
        checks += [partial(domain_hashes, file) for file in each.blocked]
        for check in checks:
            attempt(f'source "{name}"', check, problems)
    if template and tokenizer:
        from tokenmill.chat.render import check_template

        for train_on in dict.fromkeys(source.train_on for source in sources.values() if source.templated):
            attempt("tokenizer", partial(check_template, template, tokenizer, train_on), problems)
    return list(dict.fromkeys(problems))


def probe_name() -> str:
    return f".probe.{owner_name()}{TEMPORARY_SUFFIX}"


def _check_writable(folder: Location) -> None:
    if folder.is_http:
        raise TokenmillError(f"cannot write to {folder} over HTTP. Name a folder, or a URL such as s3://bucket/out.")
    try:
        if folder.is_local and not os.path.lexists(folder.url):
            # A build that fails should leave no folder, and one that was removed again could be another build's.
            TemporaryFile(dir=next(each for each in Path(folder.url).parents if os.path.lexists(each))).close()
        else:
            (probe := folder / probe_name()).write(b"tokenmill")
            probe.remove()
    except OSError as error:
        raise TokenmillError(
            f"cannot write to {folder}: {describe(error)}. Check the credentials, or choose another place."
        ) from None


def _check_output(output: Output) -> None:
    _check_writable(output.root)
    if not output.pattern:
        output.refuse_foreign_files(output.root)


def storage_problems(output: Output | None, cache: Location) -> list[str]:
    problems: list[str] = []
    attempt("cache", lambda: _check_writable(cache), problems)
    if output is not None:
        attempt("output", lambda: _check_output(output), problems)
    return problems
