"""List the entries of a tar or a zip, in their stored order.

`tarfile` and `zipfile` parse the headers. The walk is ours, since `tarfile` takes a damaged header for the end.
"""

import lzma
import stat
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, cast

from tokenmill.concurrency import check_stop
from tokenmill.errors import TokenmillError
from tokenmill.inputs.compression import OUTPUT_BYTES, Inflater, content_pieces, decompressor, stream_pieces
from tokenmill.inputs.ranges import ByteRange, ReadAt, Rereader, positional
from tokenmill.inputs.signatures import codec_of


@dataclass(frozen=True, slots=True)
class ArchiveEntry:
    """Anything but a folder. Its content is `size` bytes from `start`."""

    path: str
    size: int
    start: int
    content: Callable[[], ReadAt] | None  # a link or a device has none


def entry_path(stored_name: str) -> str:
    """Name an entry as unpacking would, so that `./a` and `../data/a` are not taken for hidden."""
    name = stored_name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return "/".join(step for step in name.split("/") if step not in ("", ".", ".."))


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
    """Open a tar's content.

    The codec is told by the first bytes, as `tar` tells it: browsers unpack downloads, and keep their names.
    """
    read_at = positional(stored)
    if (codec := codec_of(head)) is None:
        return read_at
    return Rereader(lambda: content_pieces(cast(IO[bytes], ByteRange(read_at, 0, size)), codec)).read_at


def _after_the_end(read_at: ReadAt, start: int) -> int | None:
    """Return where another tar starts, as `cat` leaves it. Reading to the very end also meets the codec's checksum."""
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
    """Return a header, and where the next one is. `TarFile.next` takes any later bad header for the archive's end."""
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


_MAGIC = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ZSTD = 93
_ENCRYPTED, _LZMA_HAS_END, _UTF8_NAME = 1, 2, 1 << 11


def _unpacked(packed: IO[bytes], info: zipfile.ZipInfo, name: str) -> Iterator[bytes]:
    method, data = info.compress_type, b""
    stream: Any
    if method == zipfile.ZIP_STORED:
        return iter(partial(packed.read, OUTPUT_BYTES), b"")
    if method == zipfile.ZIP_DEFLATED:
        stream = Inflater(-zlib.MAX_WBITS)
    elif method in (zipfile.ZIP_BZIP2, _ZSTD):
        stream = decompressor("zstd" if method == _ZSTD else "bz2")
    elif method == zipfile.ZIP_LZMA:  # its properties, then its size, make the header of an .lzma file
        size = -1 if info.flag_bits & _LZMA_HAS_END else info.file_size
        stream, data = lzma.LZMADecompressor(lzma.FORMAT_ALONE), packed.read(9)[4:] + struct.pack("<q", size)
    else:
        spelled = zipfile.compressor_names.get(method, f"method {method}")  # type: ignore[attr-defined]
        raise TokenmillError(f"{name} is packed with {spelled}, which is not read. Unpack it, and name the folder.")
    return stream_pieces(packed, stream, data)


def _checked_pieces(read_at: ReadAt, info: zipfile.ZipInfo, limit: int, name: str) -> Iterator[bytes]:
    if info.flag_bits & _ENCRYPTED:
        raise TokenmillError(f"{name} is encrypted. Unpack it with its password, and name the folder.")
    header = read_at(info.header_offset, _LOCAL_HEADER.size)
    magic, name_size, extra_size = _LOCAL_HEADER.unpack(header.ljust(_LOCAL_HEADER.size))
    start = info.header_offset + len(header) + name_size + extra_size
    if magic != _MAGIC or start + info.compress_size > limit:  # members that overlap can unpack to anything
        raise ValueError("a member is not where the archive's directory says")
    size = checksum = 0
    for piece in _unpacked(cast(IO[bytes], ByteRange(read_at, start, info.compress_size)), info, name):
        size, checksum = size + len(piece), zlib.crc32(piece, checksum)
        if size >= info.file_size and (size, checksum) != (info.file_size, info.CRC):  # no reader asks for more
            raise ValueError("a member fails its checksum")
        yield piece


def _content(read_at: ReadAt, info: zipfile.ZipInfo, limit: int, name: str) -> ReadAt:
    if not info.file_size and info.CRC:
        raise ValueError("a member fails its checksum")
    return Rereader(partial(_checked_pieces, read_at, info, limit, name)).read_at


def _name(info: zipfile.ZipInfo) -> str:
    """Decode a member's name.

    The `zip` program and macOS write UTF-8 without saying so, and Windows may write backslashes.
    """
    name = info.filename
    with suppress(UnicodeError):
        name = name if info.flag_bits & _UTF8_NAME else name.encode("cp437").decode()
    return name.replace("\\", "/")


def zip_entries(stored: IO[bytes], head: bytes, name: str) -> list[ArchiveEntry]:
    """List the entries in their stored order, which a remote file can be fetched in."""
    try:
        with zipfile.ZipFile(stored) as archive:
            infos, directory = sorted(archive.infolist(), key=lambda info: info.header_offset), archive.start_dir
    except (zipfile.BadZipFile, NotImplementedError, UnicodeError, struct.error) as error:
        raise ValueError(str(error)) from None
    starts = [*(info.header_offset for info in infos), directory]
    if starts[0] < 0 or (starts[0] and head.startswith(_MAGIC)):
        raise ValueError("its directory does not list its first member, as when two zips are joined")
    read_at, entries = positional(stored), []
    for info, limit in zip(infos, starts[1:], strict=True):
        if not (path := _name(info)).endswith("/"):
            opener = partial(_content, read_at, info, limit, f"{name}/{path}")
            is_link = stat.S_ISLNK(info.external_attr >> 16)
            entries.append(ArchiveEntry(entry_path(path), info.file_size, 0, None if is_link else opener))
    return entries
