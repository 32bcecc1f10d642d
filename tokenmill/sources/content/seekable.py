"""What Python's buffered readers and Arrow ask of a file, for a class that can only `read`."""

import io
from typing import Any


class SeekableBytes(io.RawIOBase):
    """A subclass reads from `_position`, and moves it on."""

    def __init__(self, size: int) -> None:
        self._size, self._position = size, 0

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer)) or b""
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
