"""Name some of a folder's files in few words: the folder itself, some globs, or else a list."""

import glob
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

from tokenmill.errors import TokenmillError
from tokenmill.sources.kinds import COMPRESSIONS

_ENDING = re.compile(rf"\.\w+(\.({'|'.join(COMPRESSIONS)}))?$", re.IGNORECASE)


def ending(name: str) -> str:
    """`.jsonl.gz`"""
    return found[0] if (found := _ENDING.search(name)) else ""


def _globs(name: str) -> Iterator[str]:
    """That match it, the widest first."""
    yield f"*{ending(name)}"
    if (stem := re.split(r"\d", name, maxsplit=1)[0]) not in ("", name):
        yield f"{glob.escape(stem)}*{ending(name)}"


def _cover(folder: str, wanted: Sequence[str], unwanted: Sequence[str], top: bool = False) -> list[str]:
    """`wanted` and `unwanted` are paths below the folder."""
    if not unwanted:
        return [folder]
    endings, in_the_way = sorted({ending(name) for name in wanted}), {ending(name) for name in unwanted}
    if top and any("/" in name for name in wanted) and in_the_way.isdisjoint(endings):
        return [posixpath.join(folder, f"**/*{each}") for each in endings]
    own: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))  # by subfolder, or "" for none
    for side, names in enumerate((wanted, unwanted)):
        for name in names:
            step, slash, rest = name.partition("/")
            own[step if slash else ""][side].append(rest or step)
    here, others = own.pop("", ([], []))
    matched: dict[str, list[str]] = defaultdict(list)
    clear: dict[str, bool] = {}
    for name in here:
        for each in _globs(name):
            if each not in clear:
                clear[each] = not any(fnmatchcase(other, each) for other in [*others, *own])
        matched[next(filter(clear.get, _globs(name)), name)].append(name)
    paths = [posixpath.join(folder, pattern if names[1:] else names[0]) for pattern, names in matched.items()]
    return paths + [path for step, sides in own.items() if sides[0] for path in _cover(f"{folder}/{step}", *sides)]


def numbered_paths(names: list[str]) -> list[str]:
    """For local files whose names differ in their numbers alone."""
    pattern = re.sub(r"\d+", "*", glob.escape(names[0]))
    return [pattern] if sorted(glob.glob(pattern)) == sorted(names) else names


def paths_for(
    typed: str, root: str, wanted: Sequence[str], every: Collection[str], listed: Callable[[list[str]], set[str]]
) -> list[str]:
    """The files are named by their paths below `root`. `listed` gives those that a source of some paths would read."""
    unwanted = sorted({*every} - {*wanted})
    for paths in ([typed], _cover(root, wanted, unwanted, top=True)):
        with suppress(TokenmillError):
            if listed(paths) == {*wanted}:
                return paths
    return [f"{root}/{name}" for name in wanted]
