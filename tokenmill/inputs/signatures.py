"""Refuse a file whose first bytes contradict its name, since a reader might make text of it."""

import re
from contextlib import suppress
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.inputs.compression import PieceReader, content_pieces
from tokenmill.inputs.units import ARCHIVES, InputFile, kind_of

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
    """A first byte of bzip2 costs a whole block."""
    return "://" not in file.url and file.compression in (None, "gzip", "zstd")


def check_local_file(file: InputFile) -> None:
    """Other faults are left for the build to meet."""
    with suppress(OSError, EOFError, ValueError, MemoryError), open(file.url, "rb") as stored:
        check_not_a_pointer(file, stored.peek(HEAD_BYTES))
        content: Any = stored
        if file.compression:
            content = PieceReader(content_pieces(stored, file.compression, HEAD_BYTES))
        check_content(file, content.read(HEAD_BYTES))
