"""The checks that open files: columns in the inputs, and room to write. They run before any tokenizing."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from os import rmdir

from tokenmill.concurrency import in_parallel
from tokenmill.errors import TokenmillError
from tokenmill.format.output import Output
from tokenmill.plan.plan import Inputs, score_column
from tokenmill.plan.problems import attempt
from tokenmill.recipe.model import Input
from tokenmill.sources.read import check_columns
from tokenmill.sources.rows import Reading
from tokenmill.storage.atomic import TEMPORARY_SUFFIX
from tokenmill.storage.location import Location
from tokenmill.storage.owner import owner_name
from tokenmill.storage.retry import describe


def column_problems(listed: Sequence[tuple[str, Input, Inputs]]) -> list[str]:
    """Only the first file is opened: the build may never need the others."""

    def check(entry: tuple[str, Input, Inputs]) -> list[str]:
        label, given, inputs = entry
        found: list[str] = []
        reading = replace(Reading.of(given), score=score_column(given))
        for unit in inputs.units[:1]:
            attempt(label, lambda unit=unit: check_columns(unit.files[0], reading), found)  # type: ignore[misc]
        return found

    return [problem for found in in_parallel(check, listed, 8) for problem in found]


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
