"""What a run has seen of a build, from its loader's state. `after` leaves that out of the next build."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.format.arrays import ranges
from tokenmill.format.files import BuildFiles
from tokenmill.format.splits import INDEX_BLOCK, SplitReader
from tokenmill.loader.checkpoint import MOST_HEADER_BYTES, read_outline
from tokenmill.loader.order import WindowOrder
from tokenmill.loader.state import build_states, damaged_state
from tokenmill.storage.location import Location
from tokenmill.storage.pinned import Array

_WINDOW_BLOCK = 1 << 16
_AS_JSON = "json.dump(loader.state_dict(), file)"


def run_state(build: BuildFiles, state: Mapping[str, Any] | str | os.PathLike[str]) -> dict[str, Any]:
    """Return a run's place in the train split of `build`, as plain JSON values.

    `state` is a loader's state, or a file that holds one: from `save_state`, or JSON.
    """
    if isinstance(state, Mapping):
        return _of_build(build, state)
    saved = saved_state(state)
    with _naming(Location.of(state)):
        return _of_build(build, saved)


def saved_state(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read the one loader's state in a file from `save_state`, or in JSON."""
    saved = _read(file := Location.of(path))
    with _naming(file):
        build_states(state := _only_state(saved))
    return state


@contextmanager
def _naming(file: Location) -> Iterator[None]:
    try:
        yield
    except TokenmillError as error:
        raise TokenmillError(f"{file}: {error}") from None


def _read(file: Location) -> Any:
    try:
        head = file.read(0, 8)
        if head[4:] == bytes(4):  # the size of a safetensors header; no JSON has these bytes
            return read_outline(file)
        if head.decode(json.detect_encoding(head), "ignore").lstrip()[:1] not in "{[":
            raise ValueError
        return json.loads(file.read(0, MOST_HEADER_BYTES))
    except (FileNotFoundError, NotADirectoryError):
        raise TokenmillError(f"there is no loader's state at {file}.") from None
    except OSError as error:
        raise TokenmillError(f"cannot read the loader's state at {file}: {error.strerror or error}.") from None
    except (ValueError, RecursionError):
        raise TokenmillError(
            f"{file} is damaged, or is neither a file of save_state nor JSON. From any other checkpoint, "
            f"write the loader's state out with {_AS_JSON}."
        ) from None


def _states(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping) and "version" in value and ("windows" in value or "blend" in value):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _states(item, f"{path}[{key!r}]")


def _only_state(saved: Any) -> Any:
    if not (found := list(_states(saved, "state"))):
        raise TokenmillError("it holds no loader's state. Save loader.state_dict() in it.")
    first_path, first = found[0]
    if other := next((path for path, state in found if state != first), None):
        raise TokenmillError(
            f"it holds more than one loader's state: {first_path} and {other}. "
            f"Write out that of the training loader with {_AS_JSON}."
        )
    return first


def _of_build(build: BuildFiles, saved: Any) -> dict[str, Any]:
    states, id = build_states(saved), build.manifest["id"]
    if not (state := states.get(id)):
        others = ", ".join(each[:12] for each in states)
        raise TokenmillError(
            f"the state is from another build ({others}) than {build.url} ({id[:12]}). "
            "Name the build that the run read."
        )
    if state["split"] != "train" or state["source"] is not None:
        raise TokenmillError(f'the state is of a loader of "{state["split"]}". Give that of the training loader.')
    if state["order"] == "random":
        raise TokenmillError(
            'the run had order="random", which draws windows with replacement and has no place in the build. '
            "Leave the state out to count the whole build as served, or use `splits_from` to count none of it."
        )
    packing = build.manifest["packing"]
    if state["packed"] != (packing is not None) or (packing and packing["row_tokens"] != state["seq_len"]):
        raise damaged_state("its rows are not those of the build")
    if state["windows"] and not _order(build, state).windows:
        raise damaged_state("it counts windows that the build does not have")
    return json.loads(json.dumps(state))


def _order(build: BuildFiles, state: Mapping[str, Any]) -> WindowOrder:
    train = build.split("train")
    return WindowOrder(
        [(0, train["tokens"])],
        [span["start"] for span in train["spans"]],
        name=state["order"],
        seq_len=state["seq_len"],
        seed=state["seed"],
        packed=state["packed"],
        tails=state.get("tails", False) or train["tokens"] <= state["seq_len"],
        max_seq_len=state.get("max_seq_len"),
    )


def passes(build: BuildFiles, state: Mapping[str, Any] | None) -> Iterator[Array]:
    """Yield, for a block of train's documents at a time, the epochs in which a served window touched each.

    `state` is from `run_state`. With None, the whole build was served once.
    """
    blocks = ranges(0, build.split("train")["documents"], INDEX_BLOCK)
    if state and state.get("begun"):
        state = {**state, "windows": state["windows"] + 1}
    if state is None or not state["windows"]:
        yield from (np.full(end - first, state is None, np.uint32) for first, end in blocks)
        return
    split, order = SplitReader(build, "train"), _order(build, state)
    # The served windows are those between the first edge and the second, the third and the fourth, and so on.
    edges = np.array([0, *(edge for skipped in state.get("skipped", []) for edge in skipped), state["windows"]])
    whole = int(np.maximum(edges[1::2] // order.windows + edges[::2] // -order.windows, 0).sum())
    broken = np.unique(edges[edges % order.windows > 0] // order.windows).tolist()

    def served(epoch: int, windows: Array) -> Array:
        return np.searchsorted(edges, order.counts(windows, epoch), side="right") % 2 == 1

    touched = _touched_in_rows if split.packed else _touched
    for first, end in blocks:
        counts = np.zeros(end - first, np.int64)
        if whole:  # only the tokens after the last window are never served
            counts += whole * (split.packed or np.less(*_windows_of(split, order, first, end)))
        for epoch in broken:
            counts += touched(split, order, first, end, partial(served, epoch))
        yield np.minimum(counts, np.iinfo(np.uint32).max).astype(np.uint32)


def _windows_of(split: SplitReader, order: WindowOrder, first: int, end: int) -> tuple[Array, Array]:
    offsets = split.offsets.read(first, end + 1).astype(np.int64)
    return order.touching(offsets[:-1], offsets[1:])


def _touched(split: SplitReader, order: WindowOrder, first: int, end: int, served: Callable[[Array], Array]) -> Array:
    lows, highs = _windows_of(split, order, first, end)
    touched = np.zeros(end - first, bool)
    for low, high in ranges(int(lows[0]), int(highs[-1]), _WINDOW_BLOCK):
        before = np.concatenate([[0], np.cumsum(served(np.arange(low, high)))])
        near = slice(np.searchsorted(highs, low, side="right"), np.searchsorted(lows, high))
        touched[near] |= before[highs[near].clip(low, high) - low] > before[lows[near].clip(low, high) - low]
    return touched


def _touched_in_rows(
    split: SplitReader, order: WindowOrder, first: int, end: int, served: Callable[[Array], Array]
) -> Array:
    touched = np.zeros(end - first, bool)
    for low, high in ranges(*split.entries_between(first, end), INDEX_BLOCK):
        pieces = split.ordered_pieces(low, high)
        touched[pieces.document[served(pieces.position // order.width)] - first] = True
    return touched
