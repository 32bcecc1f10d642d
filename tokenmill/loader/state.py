"""A loader's stored state, and the rules for continuing from one."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NotRequired, Self, TypedDict, cast

import numpy as np

from tokenmill.errors import TokenmillError, redact
from tokenmill.format.manifest import misshapen
from tokenmill.loader.order import ORDERS
from tokenmill.loader.ranges import FAR, merged
from tokenmill.loader.stream import ServedTokens
from tokenmill.storage.pinned import Array

log = logging.getLogger("tokenmill")

#: Of a position: it covers the layout and the order of the windows. In 0.1, that was the whole state.
POSITION_VERSION = 1
#: Of a state, which holds the position as one string, since some checkpoints load only the keys that they expect.
STATE_VERSION = 2


class SavedStage(TypedDict):
    name: str
    start: int
    end: int
    hash: str


class BuildState(TypedDict):
    """How far a run has come in one build. A blend's state lists one for each, under "blend"."""

    version: int
    windows: int  # of the sequence that the settings define, served or skipped
    build: str
    split: str | None
    source: str | None
    seq_len: int
    packed: bool
    order: str
    seed: int
    stages: list[SavedStage]
    skipped: NotRequired[list[list[int]]]  # [start, end) ranges of those windows, in order
    max_seq_len: NotRequired[int | None]
    begun: NotRequired[int]  # tokens of the next window that were served at a shorter seq_len
    tails: NotRequired[bool]  # whether an epoch ends with the tokens after the last whole window


class BlendState(TypedDict):
    version: int
    blend: list[dict[str, Any]]  # a `BuildState` for each build that the run has ever had
    turns: dict[str, int]  # the weights, by the ids of the builds that have any
    since: int  # windows since those were set


class SavedSkips(TypedDict):
    """The skipped steps, which a build's state and a blend's may both have."""

    skip_steps: NotRequired[list[list[int]]]


@dataclass(frozen=True)
class RunPosition:
    """The position of a run. `counts` and `skipped` go by the loader's members."""

    counts: list[int]
    skipped: list[Array]
    begun: list[int]
    since: int = 0
    #: Builds that have left the blend. Their places are kept for their return, and for `after`.
    absent: list[BuildState] = field(default_factory=list)
    #: Rows of a first step, an end step, that first step's first window, and the windows in each of those steps.
    skip_steps: Array = field(default_factory=lambda: np.empty((0, 4), np.int64))

    @classmethod
    def start(cls, members: int) -> Self:
        return cls([0] * members, [merged()] * members, [0] * members)

    @property
    def windows(self) -> int:
        return sum(self.counts) + sum(state["windows"] for state in self.absent)


def _stages(stream: ServedTokens) -> list[dict[str, Any]]:
    return [{"name": s["name"], "start": s["start"], "end": s["end"], "hash": s["hash"]} for s in stream.stages]


def _settings(stream: ServedTokens, settings: Mapping[str, Any]) -> dict[str, Any]:
    return {"split": stream.split, **settings, "packed": stream.row_tokens is not None}


def _turns(ids: Sequence[str], turns: Sequence[int]) -> dict[str, int]:
    return {id: count for id, count in zip(ids, turns, strict=True) if count}


def position_of(
    place: RunPosition, streams: Sequence[ServedTokens], turns: Sequence[int], settings: Mapping[str, Any]
) -> dict[str, Any]:
    states = [
        {"version": POSITION_VERSION, "windows": count, "begun": begun, "build": stream.id}
        | _settings(stream, settings)
        | {"stages": _stages(stream)}
        | ({"skipped": skipped.tolist()} if len(skipped) else {})
        for stream, count, skipped, begun in zip(streams, place.counts, place.skipped, place.begun, strict=True)
    ] + [dict(state) for state in place.absent]
    weights = _turns([stream.id for stream in streams], turns)
    blend = BlendState(version=POSITION_VERSION, blend=states, turns=weights, since=place.since)
    state = dict(blend) if len(states) > 1 else states[0]
    return state | ({"skip_steps": place.skip_steps.tolist()} if len(place.skip_steps) else {})


def state_of(position: Mapping[str, Any]) -> dict[str, Any]:
    windows = sum(each["windows"] for each in position.get("blend", [position]))
    return {"version": STATE_VERSION, "windows": windows, "position": json.dumps(position)}


def position_in(state: Any) -> Any:
    """Return the position that a state of either version holds. It is not yet checked."""
    if not isinstance(state, Mapping) or state.get("version") != STATE_VERSION:
        return state
    try:
        if state_of(position := json.loads(state["position"])) == state:
            return position
    except (KeyError, TypeError, ValueError, AttributeError):
        raise damaged_state("its position cannot be read") from None
    raise damaged_state("its other keys do not fit its position")


def damaged_state(fault: str) -> TokenmillError:
    return TokenmillError(f"the loader's state is damaged ({fault}). Pass what Loader.state_dict() returned.")


def _require(state: Any, shape: Any) -> None:
    if not isinstance(state, Mapping) or "version" not in state:
        raise TokenmillError("this is not a loader's state. Pass what Loader.state_dict() returned.")
    if state["version"] != POSITION_VERSION:
        raise TokenmillError(
            f"the loader's state has version {state['version']}, and this tokenmill reads up to version "
            f"{STATE_VERSION}. Upgrade tokenmill."
        )
    if fault := next(misshapen(dict(state), shape, {}), None):
        raise damaged_state(fault)


def _in_order(ranges: list[list[int]], end: int) -> bool:
    edges = [0, *chain.from_iterable(ranges), end]
    return all(len(each) == 2 for each in ranges) and edges == sorted(edges)


def _checked(state: Any) -> BuildState:
    _require(state, BuildState)
    if not 0 <= state["windows"] <= FAR or state["seq_len"] < 1 or state["order"] not in ORDERS:
        raise damaged_state("its windows, seq_len or order cannot be")
    if (state.get("max_seq_len") or 0) % state["seq_len"] or not 0 <= state.get("begun", 0) < state["seq_len"]:
        raise damaged_state("its seq_len does not fit its max_seq_len")
    if not _in_order(state.get("skipped", []), state["windows"]):
        raise damaged_state("its skipped windows are not ranges in order")
    return cast(BuildState, {key: state[key] for key in BuildState.__annotations__ if key in state})


def build_states(state: Any) -> dict[str, BuildState]:
    """Return the position in each build, by its id, from a state of any kind."""
    state = position_in(state)
    if not isinstance(state, Mapping) or "blend" not in state:
        return {(only := _checked(state))["build"]: only}
    _require(state, BlendState)
    states = {each["build"]: each for each in map(_checked, state["blend"])}
    if not 0 < len(states) == len(state["blend"]):
        raise damaged_state("its blend lists no build, or one twice")
    if not 0 <= state["since"] <= sum(each["windows"] for each in states.values()):
        raise damaged_state("its weights are older than its run")
    return states


def _saved_skips(state: Any) -> Array:
    _require(state, SavedSkips)
    rows = state.get("skip_steps", [])
    sound = all(len(row) == 4 and row[3] > 0 and 0 <= row[2] < 2 * FAR - (row[1] - row[0]) * row[3] for row in rows)
    if not sound or not _in_order([row[:2] for row in rows], FAR):
        raise damaged_state("its skip_steps are not ranges in order")
    return np.array(rows, np.int64).reshape(-1, 4)


def _at_length(state: BuildState, seq_len: int) -> BuildState:
    """Count a place in windows of another length. One that was skipped only in part counts as served."""
    old = state["seq_len"]
    if old == seq_len or not (long := state.get("max_seq_len")) or long % seq_len:
        return state
    windows, begun = divmod(state["windows"] * old + state.get("begun", 0), seq_len)
    skipped = merged([(-(-start * old // seq_len), end * old // seq_len) for start, end in state.get("skipped", [])])
    begun *= state["order"] != "random"
    return state | {"seq_len": seq_len, "windows": windows, "begun": begun, "skipped": skipped.tolist()}


def read_state(
    state: Any,
    streams: Sequence[ServedTokens],
    turns: Sequence[int],
    settings: Mapping[str, Any],
    allow_new_build: bool,
) -> RunPosition:
    """Return the position at which to go on. Each build must have given this loader the same windows so far."""
    state, seq_len = position_in(state), settings["seq_len"]
    saved_length = next(iter((absent := build_states(state)).values()))["seq_len"]
    absent = {build: _at_length(each, seq_len) for build, each in absent.items()}
    skip_steps = _saved_skips(state)
    if saved_length != seq_len:
        skip_steps[:, 2:] = np.maximum(skip_steps[:, 2:] * saved_length // seq_len, [0, 1])
    weights = state.get("turns") if "blend" in state else dict.fromkeys(absent, 1)
    since = state["since" if "blend" in state else "windows"]
    found = [absent.pop(stream.id, None) for stream in streams]
    if len(streams) == len(absent) == 1 and found == [None]:
        found = [absent.popitem()[1]]
    for index, stream in enumerate(streams):
        found[index] = found[index] or _pop_forerunner(absent, stream)
    for stream, saved in zip(streams, found, strict=True):
        if saved:
            _require_same_windows(saved, stream, _settings(stream, settings), allow_new_build)
    joined = [stream.name for stream, saved in zip(streams, found, strict=True) if not saved]
    left = ", ".join(id[:12] for id in absent if id in weights)
    if not any(found) and not allow_new_build:
        raise TokenmillError(
            f"the state is from other builds ({left}) than any that this loader reads. "
            "To go on with these, each from its first window, pass allow_new_build=True."
        )
    if joined and left:  # a build that was made again has another id, and may hold what the run has seen
        log.warning(
            "%s left the blend, and %s joins from its first window. If that was rebuilt, build it `after` the run.",
            left,
            " and ".join(map(redact, joined)),
        )
    ids = [saved["build"] if saved else stream.id for stream, saved in zip(streams, found, strict=True)]
    return RunPosition(
        counts=[saved["windows"] if saved else 0 for saved in found],
        skipped=[merged(saved.get("skipped", []) if saved else []) for saved in found],
        begun=[saved.get("begun", 0) if saved else 0 for saved in found],
        since=since if (_turns(ids, turns), seq_len) == (weights, saved_length) else 0,
        absent=list(absent.values()),
        skip_steps=skip_steps,
    )


def _pop_forerunner(absent: dict[str, BuildState], stream: ServedTokens) -> BuildState | None:
    """Take the state of an absent build that began as this one does. Starting afresh would repeat its windows."""
    opening = [stage["hash"] for stage in stream.stages[:1]]
    alike = [
        state for state in absent.values() if state["windows"] and [s["hash"] for s in state["stages"][:1]] == opening
    ]
    return absent.pop(max(alike, key=lambda state: state["windows"])["build"]) if opening and alike else None


def _require_same_windows(
    state: Mapping[str, Any], stream: ServedTokens, settings: Mapping[str, Any], allow_new_build: bool
) -> None:
    for name, value in settings.items():
        if name != "tails" and state.get(name) != value:
            raise TokenmillError(
                f"the state was saved with {name}={state.get(name)!r}, and this loader has {name}={value!r}. "
                "That changes the windows, so the run cannot go on. Use the saved value."
            )
    if state["build"] != stream.id:
        other = f"the state is from another build ({str(state['build'])[:12]}) than {stream.name}"
        if not allow_new_build:
            raise TokenmillError(
                f"{other} ({stream.id[:12]}). If they differ only in stages not yet begun, pass allow_new_build=True."
            )
        if problem := _begun_difference(state, _stages(stream)):
            raise TokenmillError(f"{other}, and {problem}.")


def _begun_difference(state: Mapping[str, Any], new: list[dict[str, Any]]) -> str | None:
    old, seq_len = state["stages"], state.get("max_seq_len") or state["seq_len"]
    windows = -(-(state["windows"] * state["seq_len"] + state.get("begun", 0)) // seq_len)
    if not old or not new:
        return "only the train split of a build has stages to compare"
    if windows == 0:
        return None

    def epoch(stages: list[dict[str, Any]]) -> int:
        return (stages[-1]["end"] - (not state["packed"])) // seq_len

    spread = state["order"] in ("shuffled", "random")
    all_begun = spread or windows > epoch(old)
    begun = [stage for stage in old if all_begun or stage["start"] <= (windows - 1) * seq_len]
    why = f' (order="{state["order"]}" begins every stage at once)' if spread else ""
    for index, stage in enumerate(begun):
        if index >= len(new) or any(stage[key] != new[index][key] for key in ("start", "end", "hash")):
            return f'stage "{stage["name"]}" differs and has begun{why}. Resume from an earlier state'
    if all_begun and len(new) > len(old):
        return f'stage "{new[len(old)]["name"]}" is new and would have begun{why}. Resume from an earlier state'
    if not all_begun and windows > epoch(new):
        return "the run has read past that build's end"
    return None
