"""What tar and zip both hold."""

from collections.abc import Callable
from dataclasses import dataclass

from tokenmill.sources.archives.rereading import ReadAt


@dataclass(frozen=True, slots=True)
class ArchiveEntry:
    """Anything but a folder. Its content is `size` bytes from `start`."""

    path: str
    size: int
    start: int
    content: Callable[[], ReadAt] | None  # a link or a device has none


def entry_path(stored_name: str) -> str:
    """As unpacking would name it, so that `./a` and `../data/a` are not taken for hidden."""
    name = stored_name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return "/".join(step for step in name.split("/") if step not in ("", ".", ".."))
