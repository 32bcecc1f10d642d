"""Run the checks that open files or run code: columns, functions, templates and room to write."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from os import rmdir

from tokenmill.chat.template import ChatTemplate
from tokenmill.concurrency import in_parallel
from tokenmill.errors import TokenmillError
from tokenmill.format.output import Output
from tokenmill.plan.modules import UserCode
from tokenmill.plan.plan import Inputs, attempt, score_column
from tokenmill.recipe.model import Input, Recipe, Source
from tokenmill.sources.chats import conversation_columns
from tokenmill.sources.read import check_columns, head_of
from tokenmill.sources.rows import Reading
from tokenmill.storage.location import Location
from tokenmill.storage.retry import describe
from tokenmill.storage.sync import TEMPORARY_SUFFIX, owner_name
from tokenmill.tokenizer.resolve import Tokenizer


def column_problems(listed: Sequence[tuple[str, Input, Inputs]]) -> list[str]:
    """Check a source's columns. Only the first file is opened: the build may never need the others."""

    def check(entry: tuple[str, Input, Inputs]) -> list[str]:
        label, given, inputs = entry
        found: list[str] = []
        reading = replace(Reading.of(given), score=score_column(given))
        for unit in inputs.units[:1]:
            attempt(label, lambda unit=unit: check_columns(unit.files[0], reading), found)  # type: ignore[misc]
        return found

    return [problem for found in in_parallel(check, listed, 8) for problem in found]


def holds_messages(source: Source, inputs: Inputs) -> bool:
    """Tell by the first rows whether a source's `prompt` or `completion` is a column of messages."""
    head = head_of(inputs.units[0].files[0], Reading.of(source)) if inputs.units else {}
    named = {name.strip().casefold() for name in Reading.of(source).columns}
    return any(name.strip().casefold() in named for name in conversation_columns(head))


def missing_packages(recipe: Recipe, sources: Mapping[str, Source]) -> list[str]:
    needs = {
        "quality": "numba" * any(source.quality for source in sources.values()),
        "language": "pycld2" * any(source.language for source in sources.values()),
        "dedup: near": "numba" * bool(recipe.similarity),
    }
    return [
        f"{key} needs {package}. Install tokenmill's clean extra: pip install '.[clean]' in its folder, "
        f"or pip install {package}."
        for key, package in needs.items()
        if package and not find_spec(package)
    ]


def user_code_problems(
    sources: Mapping[str, Source],
    code: Mapping[str, UserCode],
    template: ChatTemplate | None,
    tokenizer: Tokenizer | None,
) -> list[str]:
    """Try the code that is not ours: the user's functions, and the chat template."""
    problems: list[str] = []
    for name, each in code.items():
        attempt(f'source "{name}"', each.load, problems)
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
    probe, existed = folder / probe_name(), not folder.is_local or folder.size() is not None
    try:
        probe.write(b"tokenmill")
        probe.remove()
    except OSError as error:
        raise TokenmillError(
            f"cannot write to {folder}: {describe(error)}. Check the credentials, or choose another place."
        ) from None
    if not existed:
        with suppress(OSError):  # a build that fails should leave no output
            rmdir(folder.url)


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
