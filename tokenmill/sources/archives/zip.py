"""The entries of a zip. `zipfile` reads its directory, and not its members: it unpacks bzip2 and LZMA with no bound."""

import lzma
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import IO, Any, cast

from tokenmill.errors import TokenmillError
from tokenmill.sources.archives.entries import ArchiveEntry, entry_path
from tokenmill.sources.archives.rereading import ByteRange, ReadAt, Rereader, positional
from tokenmill.sources.content.compression import OUTPUT_BYTES, Inflater, decompressor, stream_pieces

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
    """The `zip` program and macOS write UTF-8 without saying so, and Windows may write backslashes."""
    name = info.filename
    with suppress(UnicodeError):
        name = name if info.flag_bits & _UTF8_NAME else name.encode("cp437").decode()
    return name.replace("\\", "/")


def zip_entries(stored: IO[bytes], head: bytes, name: str) -> list[ArchiveEntry]:
    """In their stored order, which a remote file can be fetched in."""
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
