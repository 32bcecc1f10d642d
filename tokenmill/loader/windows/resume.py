"""A loader's stored state, and the rules for continuing from one."""

from collections.abc import Mapping
from itertools import chain
from typing import Any, NotRequired, TypedDict, cast

from tokenmill.errors import TokenmillError
from tokenmill.format.shape import misshapen
from tokenmill.loader.stream import ServedTokens
from tokenmill.loader.windows.order import ORDERS

#: Covers the layout of the state and the order of the windows.
STATE_VERSION = 1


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


def _stages(stream: ServedTokens) -> list[dict[str, Any]]:
    return [{"name": s["name"], "start": s["start"], "end": s["end"], "hash": s["hash"]} for s in stream.stages]


def make_state(stream: ServedTokens, settings: dict[str, Any], windows: int) -> dict[str, Any]:
    state = {"version": STATE_VERSION, "windows": windows, "build": stream.id}
    return state | settings | {"stages": _stages(stream)}


def require_version(state: Any) -> None:
    if not isinstance(state, Mapping) or "version" not in state:
        raise TokenmillError("this is not a loader's state. Pass what Loader.state_dict() returned.")
    if state["version"] != STATE_VERSION:
        raise TokenmillError(
            f"the loader's state has version {state['version']}, and this tokenmill reads version "
            f"{STATE_VERSION}. Upgrade tokenmill."
        )


def damaged_state(fault: str) -> TokenmillError:
    return TokenmillError(f"the loader's state is damaged ({fault}). Pass what Loader.state_dict() returned.")


def checked_state(state: Any) -> BuildState:
    require_version(state)
    if fault := next(misshapen(dict(state), BuildState, {}), None):
        raise damaged_state(fault)
    if state["windows"] < 0 or state["seq_len"] < 1 or state["order"] not in ORDERS:
        raise damaged_state("its windows, seq_len or order cannot be")
    skipped = state.get("skipped", [])
    edges = [0, *chain.from_iterable(skipped), state["windows"]]
    if any(len(each) != 2 for each in skipped) or edges != sorted(edges):
        raise damaged_state("its skipped windows are not ranges in order")
    return cast(BuildState, {key: state[key] for key in BuildState.__annotations__ if key in state})


def read_state(state: Any, stream: ServedTokens, settings: dict[str, Any], allow_new_build: bool) -> int:
    """The count of windows at which to go on, if this loader would have given the same ones so far."""
    state = checked_state(state)
    windows = state["windows"]
    for name, value in settings.items():
        if state[name] != value:
            raise TokenmillError(
                f"the state was saved with {name}={state[name]!r}, and this loader has {name}={value!r}. "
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
    return windows


def _begun_difference(state: Mapping[str, Any], new: list[dict[str, Any]]) -> str | None:
    old, windows, seq_len = state["stages"], state["windows"], state["seq_len"]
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
