"""Arrow IPC, as a file (Feather) or as a stream (`save_to_disk`)."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO

import pyarrow as pa

from tokenmill.inputs.files import OpenMember, open_stream, unpacked_copy
from tokenmill.inputs.units import InputFile
from tokenmill.sources.formats.columns import Columns
from tokenmill.sources.reading import Reading
from tokenmill.sources.rows import BATCH_BYTES, Rows

_MAGIC = b"ARROW1"
_JOINED = "it goes on after its end, as when two files are joined"


def read(file: InputFile, start: int, end: int | None, reading: Reading) -> Iterator[Rows]:
    with open_stream(file, [] if end == 0 else None) as stream, ExitStack() as stack:
        batches: Iterator[pa.RecordBatch]
        if stream.peek(8).startswith(_MAGIC):
            if end == 0 and (file.compression or isinstance(file, OpenMember)) and file.size > BATCH_BYTES:
                return  # its footer lies behind all of it
            seekable = stack.enter_context(unpacked_copy(stream, _MAGIC)) if file.compression else stream
            indexed = pa.ipc.open_file(seekable)
            schema, batches = indexed.schema, _indexed_batches(indexed, seekable)
        else:
            reader = pa.ipc.open_stream(watched := _Watched(stream))
            schema, batches = reader.schema, _to_the_end(reader, watched)
        columns = Columns(schema, reading)
        row = 0
        for batch in batches if end != 0 else ():
            batch.validate()
            yield from columns.rows(batch, row)
            row += batch.num_rows


def _indexed_batches(indexed: pa.ipc.RecordBatchFileReader, seekable: IO[bytes]) -> Iterator[pa.RecordBatch]:
    """Yield an Arrow file's batches, and refuse joined files.

    Of files that `cat` has joined, the last one's footer can fit the first one's batches.
    """
    yield from map(indexed.get_batch, range(indexed.num_record_batches))
    rest = b""
    while block := seekable.read(1 << 20):
        if 2 * _MAGIC in (rest := rest[-2 * len(_MAGIC) :] + block):
            raise ValueError(_JOINED)


class _Watched:
    """A stream that watches for Arrow's end marker: Arrow takes one that is cut between two batches for whole."""

    closed = False

    def __init__(self, stream: pa.NativeFile) -> None:
        self._stream, self.ran_out = stream, False

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        self.ran_out |= len(data) < size
        return data


def _to_the_end(batches: Iterator[pa.RecordBatch], watched: _Watched) -> Iterator[pa.RecordBatch]:
    yield from batches
    if watched.ran_out:
        raise EOFError("the stream has no end marker")
    if watched.read(1 << 16).strip(b"\0"):
        raise ValueError(_JOINED)
