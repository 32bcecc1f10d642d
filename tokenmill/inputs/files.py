"""Open an input file, or a member of an archive, as a stream. Refuse one whose first bytes contradict its name."""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from tempfile import TemporaryFile
from typing import IO, Any, cast

from tokenmill.concurrency import check_stop
from tokenmill.errors import TokenmillError
from tokenmill.inputs.compression import BUFFER_BYTES, PieceReader, content_pieces, decompressed
from tokenmill.inputs.stored import Ranges, open_bytes
from tokenmill.inputs.units import ARCHIVES, InputFile, kind_of
from tokenmill.storage.location import home

HEAD_BYTES = 512
#: Of a Git LFS pointer, with a size of 1 to 15 digits and either line end.
POINTER_SIZES = range(126, 144)
LARGE_TEXT_BYTES = 1 << 20

_POINTER = re.compile(
    rb"version https://(git-lfs|hawser)\.github\.com/spec/v1\r?\n(ext-.*\n)*oid sha256:\w+\s+size \d+\s*"
)
_WARC = re.compile(rb"WARC/\d\.\d+\r?\n[\w-]+:")
_CODEC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)|(?P<xz>\xfd7zXZ\0)|(?P<bz2>BZh\d1AY&SY)"
)
_BINARY = {b"PK\x03\x04": "zip", b"PAR1\x15": "parquet", b"ARROW1\0\0": "arrow"}
_CONTAINER_NAME = re.compile(r"\.(warc|wet|wat|tar)\b", re.IGNORECASE)


class MisnamedFile(TokenmillError):
    """The file is sound, and is something else than its name or the recipe says."""


def codec_of(head: bytes) -> str | None:
    return match.lastgroup if (match := _CODEC.match(head)) else None


def _is_tar(head: bytes) -> bool:
    """Recognise a tar by the checksum of its first header, since the oldest tars have no magic."""
    stated = re.fullmatch(rb" *([0-7]+)[ \0]+", head[148:156])
    return bool(stated and b"\0" in head and int(stated[1], 8) == sum(head[:148] + b" " * 8 + head[156:HEAD_BYTES]))


def check_not_a_pointer(file: InputFile, stored_head: bytes) -> None:
    if _POINTER.fullmatch(stored_head):
        raise MisnamedFile(f"{file.name} is a Git LFS pointer, and not the data. Run `git lfs pull` in its repository.")


def check_content(file: InputFile, head: bytes) -> None:
    """Refuse a file whose first bytes, `head`, contradict its name."""
    check_not_a_pointer(file, head)
    if _WARC.match(head) and file.format != "warc":
        raise MisnamedFile(f"{file.name} is a WARC or WET file, and not {file.format}. Set format: warc.")
    kind = "tar" if _is_tar(head) else None
    if kind_of(file.order_name)[0] == file.format:  # else a binary file is one bad row, as in a folder of code
        kind = kind or next((name for magic, name in _BINARY.items() if head.startswith(magic)), None)
        if codec := codec_of(head):
            raise MisnamedFile(
                f"{file.name} holds {codec} data. Unpack it, or end its name with the codec's extension."
            )
    if kind and kind != file.format:
        what = f"a {kind} archive" if kind in ARCHIVES else kind.title()
        raise MisnamedFile(f"{file.name} is {what}, and not {file.format}. Rename it, or set format: {kind}.")


def may_be_misnamed(file: InputFile) -> bool:
    """Tell from the listing alone whether a file's name may be wrong."""
    if file.format != "text":
        return file.format in ("jsonl", "json") and not file.compression and file.size in POINTER_SIZES
    sized = file.size in POINTER_SIZES or file.size >= LARGE_TEXT_BYTES
    return bool(sized or file.compression or _CONTAINER_NAME.search(file.order_name))


def is_quick_to_check(file: InputFile) -> bool:
    """Tell whether a file's head is cheap to read. A first byte of bzip2 costs a whole block."""
    return "://" not in file.url and file.compression in (None, "gzip", "zstd")


def check_local_file(file: InputFile) -> None:
    """Refuse a file whose head shows it to be something else than it seems. Other faults are left for the build."""
    with suppress(OSError, EOFError, ValueError, MemoryError), open(file.url, "rb") as stored:
        check_not_a_pointer(file, stored.peek(HEAD_BYTES))
        content: Any = stored
        if file.compression:
            content = PieceReader(content_pieces(stored, file.compression, HEAD_BYTES))
        check_content(file, content.read(HEAD_BYTES))


def scratch_file() -> IO[bytes]:
    """Open a file with no name, so that nothing is left when the process dies.

    `/tmp` is often memory, and is not used.
    """
    home().make_folder()
    return TemporaryFile(dir=home().url)


#: Collects the stored files behind the streams opened in this context, for an estimate to ask how far they are.
OPENED: ContextVar[list[IO[bytes]] | None] = ContextVar("opened", default=None)


@dataclass(frozen=True, slots=True, kw_only=True)
class OpenMember(InputFile):
    """A member of an archive that is being read. Its `size` is its own."""

    archive: InputFile
    open: Callable[[], IO[bytes]] = field(compare=False)


@contextmanager
def open_stored(file: InputFile, wanted: Ranges = ()) -> Iterator[IO[bytes]]:
    """Open the file as stored, seekable."""
    if isinstance(file, OpenMember):
        yield file.open()
        return
    with open_bytes(file, wanted) as stored:
        if (opened := OPENED.get()) is not None:
            opened.append(stored)
        yield stored


def stored_head(file: InputFile, stored: IO[bytes]) -> bytes:
    head = stored.read(HEAD_BYTES)
    stored.seek(0)
    check_not_a_pointer(file, head)
    return head


@contextmanager
def open_stream(file: InputFile, wanted: Ranges | None = None) -> Iterator[io.BufferedReader]:
    """Open the file's content, decompressed. A compressed file raises when it ends early, or goes on after its end."""
    wanted = [(0, file.size)] if wanted is None else list(wanted)
    with open_stored(file, wanted) as stored:
        if file.compression:
            stored_head(file, stored)
            stream = decompressed(stored, file.compression)
        elif isinstance(stored, io.BufferedReader):
            stream = stored
        else:
            stream = io.BufferedReader(cast(io.RawIOBase, stored), BUFFER_BYTES)
        if not wanted or not wanted[0][0]:
            check_content(file, stream.peek(HEAD_BYTES)[:HEAD_BYTES])
        yield stream


@contextmanager
def unpacked_copy(stream: io.BufferedReader, magic: bytes) -> Iterator[IO[bytes]]:
    """Unpack a stream to disk, for a format that is read from its end, inside a codec that cannot seek."""
    head = stream.peek(HEAD_BYTES)[:HEAD_BYTES]
    if not head.startswith(magic) or not head[len(magic) :].strip(b"\0"):
        raise ValueError("what it unpacks to does not begin as that format does")
    with scratch_file() as copy:
        while block := stream.read(1 << 20):
            check_stop()
            copy.write(block)
        copy.seek(0)
        yield copy


def row_ends(file: InputFile, position: int, block: bytes) -> Any:
    """Return the bytes at which a file's line feeds or EOS tokens lie, in a block that starts at `position`."""
    import numpy as np

    items = np.frombuffer(block, file.option("dtype", "uint8"))
    found = position + np.flatnonzero(items == file.option("eos", ord("\n"))) * items.itemsize
    return found[found >= file.option("header", 0)]


def count_rows(file: InputFile, starts: Sequence[int]) -> list[int]:
    """Count the rows of a plain file that end before each of these bytes, which are in ascending order."""
    counts, rows, position = [], 0, 0
    with open_stream(file, [(0, starts[-1])]) as stream:
        for start in starts:
            while position < start and (block := stream.read(min(start - position, 1 << 20))):
                rows, position = rows + len(row_ends(file, position, block)), position + len(block)
            counts.append(rows)
    return counts
