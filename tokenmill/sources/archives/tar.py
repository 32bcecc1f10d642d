"""The entries of a tar, in their stored order."""

import tarfile
from collections.abc import Iterator
from typing import IO, Any, cast

from tokenmill.concurrency import check_stop
from tokenmill.sources.archives.entries import ArchiveEntry, entry_path
from tokenmill.sources.archives.rereading import ByteRange, ReadAt, Rereader, positional
from tokenmill.sources.content.compression import content_pieces
from tokenmill.sources.content.signatures import codec_of

MAX_HEADER_BYTES = 1 << 20
END_BYTES = 2 * tarfile.BLOCKSIZE


class _Headers:
    """The file that tarfile parses. Left alone, it would read a long name of any length into memory."""

    def __init__(self, read_at: ReadAt, position: int) -> None:
        self._read_at, self._position = read_at, position
        self._end = position + MAX_HEADER_BYTES + 4 * tarfile.BLOCKSIZE  # newer Pythons read a long name in pieces

    def read(self, size: int) -> bytes:
        if not 0 <= size <= min(MAX_HEADER_BYTES, self._end - self._position):
            raise ValueError(f"the header at byte {self._position:,} is above the limit of 1 MiB")
        data = self._read_at(self._position, size)
        self._position += len(data)
        return data

    def tell(self) -> int:
        return self._position


def tar_content(stored: IO[bytes], head: bytes, size: int) -> ReadAt:
    """The codec is told by the first bytes, as `tar` tells it: browsers unpack downloads, and keep their names."""
    read_at = positional(stored)
    if (codec := codec_of(head)) is None:
        return read_at
    return Rereader(lambda: content_pieces(cast(IO[bytes], ByteRange(read_at, 0, size)), codec)).read_at


def _after_the_end(read_at: ReadAt, start: int) -> int | None:
    """Where another tar starts, as `cat` leaves it. Reading to the very end also meets the codec's checksum."""
    position = start
    while block := read_at(position, 256 << 10):
        check_stop()
        rest = block.lstrip(b"\0")
        position += len(block) - len(rest)
        if rest:
            if position - start < END_BYTES or position % tarfile.BLOCKSIZE:
                raise ValueError(f"byte {start:,} starts neither a member nor the end of the archive")
            return position
    if position - start < tarfile.BLOCKSIZE:
        raise EOFError("the archive has no end marker")
    return None


def _header(read_at: ReadAt, position: int) -> tuple[tarfile.TarInfo, int]:
    """And where the next one is. `TarFile.next` takes any bad header but the first for the archive's end."""
    try:
        tar: Any = tarfile.TarFile(fileobj=cast(Any, _Headers(read_at, position)), encoding="utf-8")
        if (header := tar.firstmember) is None or header.size < 0 or tar.offset <= position:
            raise tarfile.ReadError("invalid header")
    except (tarfile.TarError, RecursionError, IndexError) as error:
        raise ValueError(f"the header at byte {position:,} cannot be read ({error})") from None
    return header, tar.offset


def tar_entries(read_at: ReadAt) -> Iterator[ArchiveEntry]:
    position: int | None = 0
    while position is not None:
        check_stop()
        if not read_at(position, tarfile.BLOCKSIZE).strip(b"\0"):
            position = _after_the_end(read_at, position)
            continue
        header, position = _header(read_at, position)
        if not header.isdir():
            content = (lambda: read_at) if header.isreg() and not header.issparse() else None
            yield ArchiveEntry(entry_path(header.name), header.size, header.offset_data, content)
