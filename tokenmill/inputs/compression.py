"""Decompress a file of one stream or several, and account for every byte of it.

The libraries' own file objects end a file, with no error, at padding or at a later stream that is damaged.
So the streams are walked here, and only their insides are left to the libraries, which release Python's lock.
"""

import bz2
import io
import lzma
import sys
import zlib
from collections.abc import Iterator
from typing import IO, Any

from tokenmill.concurrency import check_stop

INPUT_BYTES = 256 << 10
OUTPUT_BYTES = 1 << 20
#: Small, so that a reader's large reads go straight into its own block.
BUFFER_BYTES = 64 << 10
#: The most that `zstd --long` writes. Only as much memory is touched as the stream has unpacked to.
ZSTD_WINDOW_LOG = 31


class Inflater:
    """zlib, with the interface of the other decompressors."""

    def __init__(self, window_bits: int) -> None:
        self._zlib = zlib.decompressobj(window_bits)
        self.eof, self.needs_input, self.unused_data = False, True, b""

    def decompress(self, data: bytes, most: int) -> bytes:
        output = self._zlib.decompress(self._zlib.unconsumed_tail or data, most)
        self.eof, self.unused_data = self._zlib.eof, self._zlib.unused_data
        self.needs_input = not self._zlib.unconsumed_tail and len(output) < most
        return output


def decompressor(codec: str) -> Any:
    if codec == "gzip":
        return Inflater(32 + zlib.MAX_WBITS)
    if codec == "bz2":
        return bz2.BZ2Decompressor()
    if codec == "xz":
        return lzma.LZMADecompressor()
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: ZSTD_WINDOW_LOG})


def stream_pieces(stored: IO[bytes], stream: Any, data: bytes, most: int = OUTPUT_BYTES) -> Iterator[bytes]:
    """Yield the content of one stream, which starts with `data` and goes on in `stored`."""
    while not stream.eof:
        check_stop()
        if stream.needs_input and not (data := data or stored.read(INPUT_BYTES)):
            raise EOFError("it stops in the middle of a compressed stream")
        try:
            piece, data = stream.decompress(data, most), b""
        except MemoryError:
            raise
        except Exception as error:  # each library has an error of its own
            if "not enough memory" in str(error):
                raise MemoryError from None
            raise ValueError(str(error)) from None
        yield piece


def _after_padding(stored: IO[bytes], data: bytes, codec: str) -> bytes:
    """Return the start of the next stream, if there is one.

    Zeros are passed over where the codec's own tool allows them.
    """
    zeros = 0
    while (data := data or stored.read(INPUT_BYTES)) and not data[0]:
        check_stop()
        rest = data.lstrip(b"\0")
        zeros, data = zeros + len(data) - len(rest), rest
    # Between two gzip or bzip2 streams, zeros may be the hole that a download left.
    if zeros and not (zeros % 4 == 0 if codec == "xz" else codec != "zstd" and not data):
        raise ValueError(f"a compressed stream is followed by {zeros:,} zero bytes that {codec} does not allow there")
    return data


def content_pieces(stored: IO[bytes], codec: str, most: int = OUTPUT_BYTES) -> Iterator[bytes]:
    """Yield the decompressed bytes. Raises EOFError or ValueError unless the whole file is streams and padding."""
    if not (data := stored.read(INPUT_BYTES)):
        raise EOFError("it is empty")
    while data:
        stream = decompressor(codec)
        yield from stream_pieces(stored, stream, data, most)
        data = _after_padding(stored, stream.unused_data, codec)


class PieceReader(io.RawIOBase):
    """Pieces of bytes as a file. A read is short only at the end, and a fault is raised by every later read."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._piece, self._position = pieces, memoryview(b""), 0
        self._fault: Exception | None = None

    def readinto(self, buffer: Any) -> int:
        if self._fault:  # a generator that has failed would seem to have ended
            raise self._fault
        filled = 0
        while filled < len(buffer):
            if not self._piece:
                try:
                    self._piece = memoryview(next(self._pieces))
                except StopIteration:
                    break
                except Exception as error:
                    self._fault = error
                    raise
            size = min(len(self._piece), len(buffer) - filled)
            buffer[filled : filled + size] = self._piece[:size]
            filled, self._piece = filled + size, self._piece[size:]
        self._position += filled
        return filled

    def tell(self) -> int:
        return self._position

    def readable(self) -> bool:
        return True


def decompressed(stored: IO[bytes], codec: str) -> io.BufferedReader:
    return io.BufferedReader(PieceReader(content_pieces(stored, codec)), BUFFER_BYTES)
