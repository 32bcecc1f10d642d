"""Find what a manifest pins, on a machine that keeps it somewhere else."""

import glob
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from tokenmill.storage.location import Location


def _is_there(location: Location, size: int | None) -> bool:
    """A pattern is there when its fixed folders are."""
    found = location.size()
    if found is None and size is None:
        steps = location.url.split("/")
        folder = Location("/".join(takewhile(lambda step: not glob.has_magic(step), steps)))
        return folder.size() is not None or (not folder.is_local and bool(folder.children()))
    return size in (None, found)


@dataclass(frozen=True)
class Moved:
    """The folders of `--inputs`."""

    folders: Sequence[Location]

    def __call__(self, location: Location, size: int | None = None) -> Location:
        """The longest end of its path that is in one of the folders, or else the place that it had."""
        steps = location.url.split("://")[-1].strip("/").split("/")
        for start in range(len(steps) if self.folders else 0):
            for folder in self.folders:
                if _is_there(candidate := folder / "/".join(steps[start:]), size):
                    return candidate
        return location
