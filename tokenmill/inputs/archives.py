"""List a tar's or a zip's members, choose among them as among a folder's files, and open each for its reader.

`tarfile` and `zipfile` parse the headers. The walk is ours, since `tarfile` takes a damaged header for the end.
"""

import io
import lzma
import stat
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from itertools import islice, pairwise
from typing import IO, Any, cast

from tokenmill.concurrency import check_stop
from tokenmill.errors import TokenmillError
from tokenmill.inputs.compression import OUTPUT_BYTES, Inflater, content_pieces, decompressor, stream_pieces
from tokenmill.inputs.files import OpenMember, codec_of, open_stored, stored_head
from tokenmill.inputs.folders import (
    DATASET_NOTES,
    INFO,
    check_member,
    format_of,
    formats_of,
    is_hidden,
    is_note,
    is_table,
    leaf_of,
    may_be_stray,
    saved_extras,
    stray_files,
)
from tokenmill.inputs.ranges import BLOCK_BYTES, BLOCKS_HELD, ByteRange, ReadAt, Rereader, positional
from tokenmill.inputs.units import ARCHIVES, InputFile, member_file


@dataclass(frozen=True, slots=True)
class ArchiveEntry:
    """A member of an archive, other than a folder. Its content is `size` bytes from `start`."""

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


#: This much of a member stays in memory, for a reader that looks at it twice.
HELD_BYTES = 4 << 20
#: A tar has no directory. Where a member's outcome depends on the others, this much of it is looked through.
SURVEY_BYTES = 64 << 20
#: A name that comes twice is noticed among this many members.
NAMES_REMEMBERED = 1 << 20

Verdict = tuple[ArchiveEntry, str | None]  # its format; None if it is left out


def _opener(entry: ArchiveEntry) -> Callable[[], IO[bytes]]:
    assert entry.content
    content = entry.content()
    held = ByteRange(content, entry.start, entry.size).read(HELD_BYTES)
    if len(held) == entry.size:
        return lambda: io.BytesIO(held)

    def read_at(position: int, size: int) -> bytes:
        near = held[position : position + size]
        return near + content(entry.start + position + len(near), size - len(near)) if len(near) < size else near

    return lambda: cast(IO[bytes], ByteRange(read_at, 0, entry.size))


def _formats(archive: InputFile, entries: Iterable[ArchiveEntry]) -> dict[str, str | None]:
    """Return the format of each member.

    Of members that are all known. The notes are read in their stored order, which costs one pass.
    """
    paths: dict[str, int] = {}
    notes = {}
    for entry in entries:
        check_member(archive.name, entry.path)
        if not is_hidden(entry.path):
            paths[entry.path] = entry.size
            if entry.content and leaf_of(entry.path) in DATASET_NOTES:
                notes[entry.path] = b"" if leaf_of(entry.path) == INFO else _opener(entry)().read(HELD_BYTES)
    try:
        extras = saved_extras(archive.name, paths, notes.__getitem__, "train")
    except (KeyError, TypeError) as error:
        raise ValueError(f"its saved dataset lacks {error}") from None
    formats = formats_of(paths, extras, archive.option("format"))
    if archive.option("for_training"):
        files = [InputFile(path, "", paths[path], "", path, kind, None) for path, kind in formats.items() if kind]
        formats |= {file.name: None for own in stray_files(files).values() for file in own}
    return formats


class _TarChoice:
    """Chooses a tar's members as they come.

    Most members are judged by their names alone, so most tars are read once.
    """

    def __init__(self, archive: InputFile, entries: Callable[[], Iterator[ArchiveEntry]]) -> None:
        self._archive, self._entries = archive, entries

    def _head(self) -> Iterator[ArchiveEntry]:
        saved = False
        for entry in self._entries():
            saved = saved or leaf_of(entry.path) in DATASET_NOTES
            yield entry
            if entry.start + entry.size > SURVEY_BYTES:
                if saved:
                    raise self._too_large()
                return

    def _too_large(self) -> TokenmillError:
        return TokenmillError(
            f"{self._archive.name} holds a saved dataset, and a tar of more than {SURVEY_BYTES >> 20} MiB cannot "
            "say in time which files are its rows. Unpack it, and name the folder."
        )

    @cached_property
    def _surveyed(self) -> dict[str, str | None]:
        return _formats(self._archive, self._head())

    @cached_property
    def _names(self) -> list[ArchiveEntry]:
        """A few of the members that the survey kept."""
        kept = (entry for entry in self._head() if self._surveyed.get(entry.path))
        return [replace(entry, content=None) for entry in islice(kept, 16)]

    def __iter__(self) -> Iterator[Verdict]:
        forced, tables = self._archive.option("format"), False
        for entry in self._entries():
            check_member(self._archive.name, entry.path)
            if is_hidden(path := entry.path):
                continue
            kind, saved = format_of(path, forced), leaf_of(path) in DATASET_NOTES
            doubtful = self._archive.option("for_training") and may_be_stray(path)
            if saved or doubtful or is_note(path) or kind in ("arrow", "parquet", "json"):
                surveyed = self._surveyed
                if path in surveyed:
                    kind = surveyed[path]
                elif saved and entry.start <= SURVEY_BYTES:
                    continue
                elif saved:
                    raise self._too_large()
                elif is_note(path) and (tables or is_table(forced)):
                    kind = None
                elif doubtful and kind:  # it is judged beside the members at the head
                    kind = _formats(self._archive, [*self._names, replace(entry, content=None)])[path]
            tables = tables or is_table(kind)
            yield entry, kind


def _name_order(entry: ArchiveEntry) -> tuple[list[str], str]:
    """Sort a folder's files before its subfolders, as `datasets` reads a zip."""
    return entry.path.split("/")[:-1], entry.path


def _is_read_forwards(archive: InputFile) -> bool:
    """Tell whether an archive is read front to back, so that a remote one can be fetched in large blocks."""
    if archive.format != "zip" or not archive.option("sorted") or archive.size <= BLOCK_BYTES * (BLOCKS_HELD - 1):
        return True
    with open_stored(archive) as stored:
        order = list(map(_name_order, zip_entries(stored, stored_head(archive, stored), archive.name)))
    return sum(later < earlier for earlier, later in pairwise(order)) <= archive.size // BLOCK_BYTES


def _verdicts(archive: InputFile, stored: IO[bytes]) -> Iterable[Verdict]:
    head = stored_head(archive, stored)
    if archive.format == "tar":
        content = tar_content(stored, head, stored.seek(0, io.SEEK_END))
        return _TarChoice(archive, lambda: tar_entries(content))
    if archive.compression:
        raise TokenmillError(f"{archive.name} is a zip inside {archive.compression}. Unpack it to a plain zip.")
    entries = zip_entries(stored, head, archive.name)
    formats = _formats(archive, entries)
    if archive.option("sorted"):
        entries.sort(key=_name_order)
    return [(entry, formats[entry.path]) for entry in entries if entry.path in formats]


def _opened(archive: InputFile, entry: ArchiveEntry) -> OpenMember:
    named = replace(member_file(archive, entry.path), size=entry.size)
    keys = {each.name: getattr(named, each.name) for each in fields(named)}
    return OpenMember(**keys, archive=archive, open=_opener(entry))


def members(archive: InputFile, head_only: bool) -> Generator[tuple[str, OpenMember | None], None, None]:
    """Yield each member's path, and the member unless it is left out.

    It can be read until the next one is asked for.
    """
    seen: set[int] = set()
    left_out = None
    with open_stored(archive, [(0, archive.size)] if not head_only and _is_read_forwards(archive) else []) as stored:
        for entry, kind in _verdicts(archive, stored):
            if kind is None or entry.content is None:
                left_out = left_out or entry.path
                yield entry.path, None
                continue
            if kind in ARCHIVES:
                raise TokenmillError(
                    f"{archive.name} holds another archive, {entry.path}, and an archive in an archive is not read. "
                    "Unpack the outer one, and name the folder."
                )
            if hash(entry.path) in seen:
                raise TokenmillError(
                    f"{archive.name} holds {entry.path} twice, as when a newer copy is appended. "
                    "Unpack it, which keeps the last, and name the folder."
                )
            if len(seen) < NAMES_REMEMBERED:
                seen.add(hash(entry.path))
            yield entry.path, _opened(archive, entry)
    if not seen and not archive.option("beside_data"):
        hint = f"To read files such as {left_out}, set format." if left_out else "Leave it out."
        raise TokenmillError(f"no files to read in {archive.name}. {hint}")
