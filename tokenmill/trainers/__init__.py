"""Adapters for training frameworks, and the held-out batches that they evaluate on."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.format.files import open_build
from tokenmill.loader import Loader

#: A build's path or URL, or a blend of them.
BuildOrBlend = str | os.PathLike[str] | Mapping[Any, float]

#: The options of a training loader that say what is trained and in which order.
_TRAINING_ONLY = ("order", "seed", "epochs", "drop_last", "skip_steps", "mask_documents", "max_seq_len")


def _has_tokens(path: str | os.PathLike[str], split: str) -> bool:
    with open_build(path, own_files_only=False) as build:
        try:
            return build.split(split)["tokens"] > 0
        except TokenmillError:  # it has no such split
            return False


class HeldOut:
    """Serves each window of `val` or `test` once, in the same order on every loop.

    A blend would end when its first build ran out, so here each build has a loader of its own. They take turns in
    proportion to their lengths, which keeps the first batches a fair sample. With no such split, the length is 0.
    """

    def __init__(self, build: BuildOrBlend, split: str, options: Mapping[str, Any]) -> None:
        kept = {name: value for name, value in options.items() if name not in _TRAINING_ONLY}
        paths = list(build) if isinstance(build, Mapping) else [build]
        self._loaders = [Loader(path, split, drop_last=False, **kept) for path in paths if _has_tokens(path, split)]
        #: The names that `info["source"]` indexes.
        self.sources = list(dict.fromkeys(name for loader in self._loaders for name in loader.sources))

    def __len__(self) -> int:
        return sum(map(len, self._loaders))

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        feeds = [self._renumbered(loader) for loader in self._loaders]
        lengths = map(len, self._loaders)
        turns = [((batch + 0.5) / length, feed) for feed, length in enumerate(lengths) for batch in range(length)]
        for _, feed in sorted(turns):
            yield next(feeds[feed])

    def _renumbered(self, loader: Loader) -> Iterator[tuple[Any, ...]]:
        numbers = np.array([self.sources.index(name) for name in loader.sources])
        for batch in loader:
            info = batch[2] if len(batch) > 2 else {}
            if "source" in info:
                own = info["source"]
                info["source"] = (numbers if isinstance(own, np.ndarray) else own.new_tensor(numbers))[own]
            yield batch
