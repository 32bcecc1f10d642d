"""One trial: a recipe scaled down so that each source repeats as it will in earnest, and a trainer run on it."""

import json
import math
import os
import shlex
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil

from tokenmill.concurrency import pause
from tokenmill.digest import digest
from tokenmill.errors import TokenmillError, suggest
from tokenmill.format.text import count
from tokenmill.plan.plan import Plan
from tokenmill.plan.uses import state_of
from tokenmill.recipe.amounts import apportion
from tokenmill.recipe.load import LoadedRecipe
from tokenmill.recipe.model import Recipe
from tokenmill.run.estimate import estimate
from tokenmill.tuning.law import within
from tokenmill.version import VERSION

DEFAULT_TOKENS = 1_000_000
#: Of what a source is only estimated to hold, a mix may count on this much.
ESTIMATE_MARGIN = 0.9
#: Each source's validation is this share of a trial, within these counts, and at most a tenth of the source.
VALIDATION_SHARE, VALIDATION_TOKENS = 0.05, (2_000, 200_000)
Mix = dict[str, float]


@dataclass(frozen=True)
class Miniature:
    """The real build's figures, and the trials' size. A search stores them, as estimates move with the cache."""

    stage: str
    stages: dict[str, dict[str, int]]  # the real tokens, by stage and source
    available: dict[str, int]  # each source's tokens in one pass
    supply: dict[str, float]  # the largest share of the stage that each of its sources can fill
    tokens: int  # of a trial

    @property
    def stage_tokens(self) -> int:
        return sum(self.stages[self.stage].values())

    @property
    def scale(self) -> float:
        return self.tokens / sum(sum(mix.values()) for mix in self.stages.values())

    @property
    def own_mix(self) -> Mix:
        return {name: tokens / self.stage_tokens for name, tokens in self.stages[self.stage].items()}

    def held_to_supply(self, weights: np.ndarray) -> Mix:
        """Return the nearest mix that the sources can fill, in tenths of a percent."""
        supply = np.floor(np.array(list(self.supply.values())) * 1000) / 1000
        shares = np.rint(within(weights / weights.sum(), supply) * 10**9).astype(int).tolist()
        return {
            name: each / 1000 for name, each in apportion(1000, dict(zip(self.supply, shares, strict=True))).items()
        }

    @property
    def proportional_mix(self) -> Mix:
        return self.held_to_supply(np.array([self.available[name] + 1.0 for name in self.supply]))

    def proposed(self, number: int) -> Mix:
        """Return a search's n-th mix. The first two are its own and the even one, and the rest lie near and far."""
        if not number:
            return self.own_mix
        chance, own = np.random.default_rng(number), np.array(list(self.own_mix.values()))
        spread = chance.uniform(0.4, 1.8) * chance.normal(size=len(own))
        return self.held_to_supply((own + 2 / len(own)) * np.exp(spread) if number > 1 else np.ones(len(own)))


def _stage_named(plan: Plan, typed: str | None) -> str:
    stages = {stage.name: stage for stage in plan.curriculum.stages}
    mixed = [name for name, stage in stages.items() if len(stage.asks) > 1]
    if typed is not None and typed not in stages:
        raise TokenmillError(f'the recipe has no stage "{typed}". {suggest(typed, stages)}')
    if not mixed or (typed and typed not in mixed):
        raise TokenmillError(
            "there is no mix to tune, since that stage has one source. Mix several, as with stages: mixed."
        )
    if typed is None and mixed[1:]:
        raise TokenmillError(f"the recipe has several mixes. Name one with --stage: {', '.join(mixed)}.")
    if stages[name := typed or mixed[0]].ramp:
        raise TokenmillError(f'stage "{name}" has a ramp, and tune-mix finds a flat mix. Give it flat shares first.')
    return name


def miniature_of(plan: Plan, typed_stage: str | None, tokens: int | None) -> Miniature:
    stage, figures = _stage_named(plan, typed_stage), estimate(plan)
    if unknown := [name for name, source in figures.sources.items() if source.available is None]:
        raise TokenmillError(
            f'the size of source "{unknown[0]}" is not known until it is read. Build the recipe first.'
        )
    stages = {name: {source: each or 0 for source, (each, _) in mix.items()} for name, mix in figures.stages}
    available, size = {name: each.available or 0 for name, each in figures.sources.items()}, sum(stages[stage].values())
    supply = {}
    for name, own in stages[stage].items():
        whole = available[name] * plan.recipe.sources[name].max_epochs
        counted = sum(
            each.asks[name].tokens or 0 for each in plan.curriculum.stages if each.name != stage and name in each.asks
        )
        supply[name] = min(max(whole * (1 if figures.sources[name].exact else ESTIMATE_MARGIN) - counted, 0) / size, 1)
        supply[name] = max(supply[name], own / size) if own + counted <= whole else supply[name]
    if sum(supply.values()) < 1.05:
        raise TokenmillError(
            f'stage "{stage}" takes about all that its sources can give ({count(size)} tokens), so no other mix could '
            "fill it. Ask for fewer tokens, or allow repeats with max_epochs on the sources."
        )
    total = sum(sum(mix.values()) for mix in stages.values())
    return Miniature(stage, stages, available, supply, min(tokens or DEFAULT_TOKENS, total))


def _scaled_stages(recipe: Recipe, miniature: Miniature, mix: Mapping[str, float]) -> list[dict[str, Any]]:
    ramps = [
        stage.mix if any("->" in str(each) for each in stage.mix.values()) else None for stage in recipe.listed_stages
    ]
    stages = []
    for number, (name, own) in enumerate(miniature.stages.items()):
        asked = (
            {source: share * miniature.stage_tokens for source, share in mix.items()}
            if name == miniature.stage
            else own
        )
        counts = {source: ceil(tokens * miniature.scale) for source, tokens in asked.items()}
        ramp = ramps[number] if ramps else None
        stages.append({"name": name, "tokens": sum(counts.values()), "mix": ramp or counts})
    return [stage for stage in stages if stage["tokens"]]


def trial_recipe(plan: Plan, miniature: Miniature, mix: Mix, seed: int, validation: str | None) -> LoadedRecipe:
    """Return the recipe of a trial. It takes `val` from the build at `validation` or, with none, holds it out."""
    keys = plan.recipe.model_dump(exclude_defaults=True, exclude={"validation", "test", "output", "shard_tokens"})
    keys |= {"stages": _scaled_stages(plan.recipe, miniature, mix), "seed": plan.recipe.seed + seed}
    keys["sources"] = {name: keys["sources"][name] for name in miniature.available}
    for name, source in keys["sources"].items():
        # The mix is within the supply. A trial's few whole documents may still need a pass more.
        source |= {"tokens": None, "max_epochs": 10_000}
        source["unique_tokens"] = max(ceil(miniature.available[name] * miniature.scale), 1)
        source["validation_split"] = [] if validation else source.get("validation_split", [])
    if validation:
        keys["splits_from"] = validation
    elif not plan.recipe.carries_splits:
        tokens = int(np.clip(miniature.tokens * VALIDATION_SHARE, *VALIDATION_TOKENS))
        keys["validation"] = {name: max(min(tokens, each // 10), 1) for name, each in miniature.available.items()}
    return replace(plan.loaded, recipe=Recipe.model_validate(keys))


_SCRIPTS = (".py", ".sh", ".yaml", ".yml", ".toml")


class RunFailed(TokenmillError):
    """The trainer ended badly, or wrote no losses."""


@dataclass(frozen=True)
class TrainCommand:
    text: str | None  # for the shell. None stands for the built-in trainer
    folder: str

    @property
    def key(self) -> str:
        """Hash the command, with the scripts and settings that it names."""
        try:
            words = shlex.split(self.text or "")
        except ValueError as error:
            raise TokenmillError(f"--train is no command that a shell could run: {str(error).lower()}.") from None
        files = [os.path.join(self.folder, word.rpartition("=")[2]) for word in words if word.endswith(_SCRIPTS)]
        return digest(self.text or VERSION, [state_of(f"file {file}") for file in files])


def _wait(process: "subprocess.Popen[bytes]") -> int:
    """Wait for the trainer. If the search is stopped, it ends with all that it has started."""
    try:
        while (code := process.poll()) is None:
            pause(0.02)
        return code
    except BaseException:
        with suppress(psutil.Error):
            for each in (*psutil.Process(process.pid).children(recursive=True), process):
                each.kill()
        process.wait()
        raise


def _losses(result: Path) -> dict[str, float]:
    example = 'Write one such as {"web": 3.1, "code": 2.4} to the file that TOKENMILL_RESULT names.'
    try:
        losses: Any = json.loads(result.read_bytes())
    except (OSError, ValueError):
        losses = None
    if not losses or not isinstance(losses, dict):
        raise RunFailed(f"the trainer wrote no JSON object of losses. {example}")
    for name, loss in losses.items():
        if type(loss) not in (int, float) or not math.isfinite(loss):
            raise RunFailed(f'the trainer gave {str(loss)[:40]} as the loss "{name}", which is no finite number.')
    return losses


def train(command: TrainCommand, build: str, seed: int) -> dict[str, float]:
    """Run the trainer on a build, and return its losses. Raises RunFailed."""
    arguments = ["sh", "-c", command.text] if command.text else [sys.executable, "-P", "-m", "tokenmill.tuning.gpt"]
    with TemporaryDirectory() as scratch, open(Path(scratch, "log"), "w+b") as log:
        result = Path(scratch, "result.json")
        given = {"TOKENMILL_BUILD": build, "TOKENMILL_SEED": str(seed), "TOKENMILL_RESULT": str(result)}
        folder = command.folder if os.path.isdir(command.folder) else None  # another machine may lack it
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        if code := _wait(subprocess.Popen(arguments, cwd=folder, env=os.environ | given, **streams)):
            log.seek(max(log.seek(0, os.SEEK_END) - 2000, 0))
            last = log.read().decode(errors="replace").strip().splitlines()[-1:] or ["it printed nothing"]
            raise RunFailed(f"the trainer ended with status {code}: {last[0][:300]}")
        return _losses(result)
