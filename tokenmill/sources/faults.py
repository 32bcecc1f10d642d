"""Name the file and the row behind a fault in a source."""

import errno
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import pyarrow as pa

from tokenmill.concurrency import Stopped
from tokenmill.errors import TokenmillError, TransientError
from tokenmill.inputs.files import OpenMember, count_rows
from tokenmill.inputs.stored import check_unchanged
from tokenmill.inputs.units import InputFile, Unit
from tokenmill.recipe.model import Input
from tokenmill.sources.reading import Reading
from tokenmill.sources.rows import ColumnError, NoTextColumn, undecodable
from tokenmill.storage.location import home
from tokenmill.storage.retry import causes, describe, http_status, is_transient

# Arrow passes some of them on as text alone.
_NO_MEMORY = re.compile(r"\b(m|re)alloc of size \d+ failed|std::bad_alloc|Allocation error|can't start new thread")


class FileColumnError(ColumnError):
    """A column error that names its file already, so that the archive round it adds nothing."""

    def __init__(self, message: str, lacks_text: bool = False) -> None:
        super().__init__(message)
        self.lacks_text = lacks_text


def _shortage(error: BaseException) -> str | None:
    for cause in causes(error):
        number = getattr(cause, "errno", None)
        if number in (errno.EMFILE, errno.ENFILE):
            return "too many files are open. Raise the limit with `ulimit -n`, or use fewer --workers"
        if number == errno.ENOMEM or isinstance(cause, MemoryError) or _NO_MEMORY.search(str(cause)):
            return "there is not enough memory. Give the build more, or use fewer --workers"
        if number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return f"there is no room for its copy in {home()}. Free some space, or set TOKENMILL_HOME"
    return None


@contextmanager
def blamed_on(file: InputFile, reading: Reading) -> Iterator[None]:
    try:
        yield
    except FileColumnError:
        raise
    except ColumnError as error:
        hint = " To read each file whole, as one document, set format: text." if file.format == "json" else ""
        hint = "" if reading.is_chat else hint
        raise FileColumnError(f"{file.name} {error}{hint}", isinstance(error, NoTextColumn)) from None
    except (TokenmillError, Stopped):
        raise
    except OverflowError as error:
        raise TokenmillError(f"{file.name}: {error}.") from None
    except UnicodeError:
        raise TokenmillError(f"{file.name}: {undecodable(reading.encoding)}.") from None
    except Exception as error:
        if shortage := _shortage(error):
            raise TokenmillError(f"cannot read {file.name}: {shortage}.") from None
        if is_transient(error):
            raise TransientError(f"reading {file.name}: {describe(error)}. Run the build again.") from None
        if http_status(error) in (401, 403) or isinstance(error, PermissionError):
            raise TokenmillError(
                f"{file.name}: access denied ({describe(error)}). Check the file's permissions, and the "
                "credentials in the environment (HF_TOKEN, AWS_ACCESS_KEY_ID)."
            ) from None
        if not http_status(error) and not isinstance(error, OSError | EOFError | ValueError | pa.ArrowException):
            raise
        check_unchanged(file.archive if isinstance(file, OpenMember) else file)
        raise TokenmillError(
            f"{file.name} is truncated, damaged or not {file.format}: {describe(error)}. "
            "Get the file again, leave it out, or set format."
        ) from None


def describe_places(places: Sequence[tuple[InputFile, int]]) -> list[str]:
    """Name rows for a message.

    Rows count from 0, as in `trace`; an editor counts lines from 1. Each file is read at most once.
    """
    rows: dict[tuple[InputFile, int], int] = {}
    for file in {file for file, place in places if place < 0}:
        starts = sorted({~place for each, place in places if each == file and place < 0})
        with suppress(OSError, TokenmillError):
            rows |= {(file, ~byte): row for byte, row in zip(starts, count_rows(file, starts), strict=True)}

    def describe(file: InputFile, place: int) -> str:
        if (row := rows.get((file, place), place)) < 0:
            return f"{file.name}, byte {~place}"
        return f"{file.name}, line {row + 1} (row {row})" if file.format == "jsonl" else f"{file.name}, row {row}"

    return [describe(file, place) for file, place in places]


class BadRowLimit:
    """Counts a source's bad rows, and stops where it has more than it allows."""

    def __init__(self, given: Input) -> None:
        self._given, self._count = given, 0

    def check(self, unit: Unit, tally: Any, members: Mapping[int, str]) -> None:
        """Add the bad rows of a batch's tally, or of a part's receipt."""
        self._count += tally.dropped.get("bad_row", 0)
        skips, most = self._given.on_bad_row == "skip", self._given.max_bad_rows
        if not tally.bad_rows or (skips and self._count <= most):
            return
        file, place, why = tally.bad_rows[0]
        row = f"{describe_places([(unit.file(file, members), place)])[0]}: {why}"
        if skips:
            raise TokenmillError(f"more bad rows than max_bad_rows ({most:,}). Fix them or raise it. One is {row}.")
        raise TokenmillError(f"{row}. To pass over such rows, set on_bad_row: skip.")
