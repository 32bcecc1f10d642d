"""The search for a mix: propose mixes, train on each, fit a law, and confirm its best mix on fresh seeds.

Each run is a step whose result is kept in the cache, so a search goes on where it was stopped.
"""

import json
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from threading import Lock, Semaphore
from typing import Any

import numpy as np

from tokenmill.concurrency import LISTENER, Workers, check_stop, result_of, setting
from tokenmill.digest import digest
from tokenmill.errors import TokenmillError, suggest
from tokenmill.format.text import count, percent, plural, size
from tokenmill.plan.plan import Options, Plan, TrialOptions
from tokenmill.recipe.load import LoadedRecipe
from tokenmill.run.runner import Runner
from tokenmill.run.status import Result
from tokenmill.storage.location import Location
from tokenmill.storage.sync import owner_is_dead, owner_name
from tokenmill.tuning.law import FEWEST_RUNS, MixingLaw
from tokenmill.tuning.trial import Miniature, Mix, RunFailed, TrainCommand, miniature_of, train, trial_recipe

log = logging.getLogger("tokenmill")

RUNS_FOR_A_SOURCE, FEWEST_DEFAULT_RUNS = 5, 16
CONFIRMING_SEEDS = (1, 2, 3, 4)
#: Student's t for one side at 0.5%, by degrees of freedom. Two mixes may win, so noise passes once in a hundred.
_SIGNIFICANT = {1: 63.66, 2: 9.92, 3: 5.84, 4: 4.60, 6: 3.71}
#: The search stops if so many runs fail before any succeeds.
EARLY_FAILURES = 3
OWN, TUNED, PROPORTIONAL = "own", "tuned", "proportional"
Builder = Callable[[LoadedRecipe, Options], Result]


@dataclass(frozen=True)
class MixSearch:
    """What is to be searched, and where its results are kept."""

    plan: Plan
    miniature: Miniature
    runs: int
    command: TrainCommand
    target: dict[str, float]  # by loss; with none, they count equally
    folder: Location

    def result_at(self, mix: Mix, seed: int) -> Location:
        return self.folder / f"{digest(mix, seed)}.json"

    def cost(self) -> str:
        done = sum(self.result_at(self.miniature.proposed(n), 0).size() is not None for n in range(self.runs))
        confirming, tokens = 3 * len(CONFIRMING_SEEDS), self.miniature.tokens
        return (
            f'Tuning stage "{self.miniature.stage}" over {plural(len(self.miniature.supply), "source")}: '
            f"{plural(self.runs, 'run')}, {done} of them done, and up to {confirming} more to confirm. Each trains "
            f"{'your command' if self.command.text else 'the built-in GPT'} on {count(tokens)} tokens, so it will cost "
            f"{count((self.runs - done + confirming) * tokens)} tokens of training, and "
            f"{size(tokens * np.dtype(self.plan.dtype).itemsize)} in the cache for each run under way."
        )


def mix_search(
    plan: Plan, stage: str | None, runs: int | None, tokens: int | None, command: TrainCommand, target: dict[str, float]
) -> MixSearch:
    if runs is not None and runs < FEWEST_RUNS:
        raise TokenmillError(f"--runs is {runs}, and a law needs {FEWEST_RUNS} or more: about five for each source.")
    for name in () if command.text else target.keys() - plan.sources.keys():
        raise TokenmillError(f'--target names "{name}", which is no source. {suggest(name, plan.sources)}')
    folder = plan.cache / f"searches/{digest(plan.fingerprint, stage, tokens, command.key)}"
    if stored := (folder / "miniature.json").read_if_present():
        miniature = Miniature(**json.loads(stored))
    else:
        miniature = miniature_of(plan, stage, tokens)
        (folder / "miniature.json").write(json.dumps(asdict(miniature)).encode(), durable=True)
    runs = runs or max(RUNS_FOR_A_SOURCE * len(miniature.supply), FEWEST_DEFAULT_RUNS)
    return MixSearch(plan, miniature, runs, command, target, folder)


@dataclass(frozen=True)
class Trial:
    name: str
    mix: Mix  # as asked
    seed: int
    delivered: Mix = field(default_factory=dict)  # documents are whole, so a small build misses its mix a little
    losses: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    building_seconds: float = 0.0
    training_seconds: float = 0.0
    from_cache: bool = False


class TrialRunner:
    """Builds trials one at a time, and trains on as many at once as there are workers."""

    def __init__(self, search: MixSearch, build: Builder, say: Callable[[str], object], stack: ExitStack) -> None:
        self.search, self._build, self.say, self._building = search, build, say, Lock()
        self._scratch = search.folder / "builds" / owner_name()
        self._validation: str | None = None  # the build that holds it out for all the trials
        for name in filter(owner_is_dead, self._scratch.parent.children()):
            (self._scratch.parent / name).remove_folder()
        stack.callback(self._scratch.remove_folder)
        self.cluster: Workers | None = None
        if address := search.plan.options.dask:
            from tokenmill.run.cluster import Cluster

            self.cluster = stack.enter_context(Cluster(address, (), search.plan.cache, []))
        self._slots = Semaphore(self.cluster.slots + 1 if self.cluster else 1)

    def _built(self, name: str, mix: Mix, seed: int, validation: str | None) -> Result:
        plan = self.search.plan
        options = TrialOptions(
            output=(self._scratch / name).url, cache=plan.cache.url, allow_code=plan.options.allow_code
        )
        with setting(LISTENER, None):
            return self._build(trial_recipe(plan, self.search.miniature, mix, seed, validation), options)

    def _trial_build(self, trial: Trial) -> tuple[Result, float]:
        with self._building:
            began = time.monotonic()
            if self._validation is None:
                first = self._built("validation", self.search.miniature.own_mix, 0, None)
                if not first.manifest["splits"].get("val", {"tokens": 0})["tokens"]:
                    raise TokenmillError("the recipe carries over no validation documents, so no mix can be scored.")
                self._validation = first.output
            built = self._built(digest(trial.mix, trial.seed), trial.mix, trial.seed, self._validation)
            return built, time.monotonic() - began

    def run(self, trial: Trial) -> Trial:
        while not self._slots.acquire(timeout=0.1):
            check_stop()
        try:
            (built, seconds), began = self._trial_build(trial), time.monotonic()
            spans = built.manifest["splits"]["train"]["spans"]
            tokens = next(span["delivered"] for span in spans if span["name"] == self.search.miniature.stage)
            trial = replace(trial, delivered={name: tokens.get(name, 0) / sum(tokens.values()) for name in trial.mix})
            arguments = self.search.command, built.output, trial.seed
            try:
                losses = result_of(self.cluster.submit(train, *arguments)) if self.cluster else train(*arguments)
            finally:
                Location(built.output).remove_folder()
            return replace(trial, losses=losses, building_seconds=seconds, training_seconds=time.monotonic() - began)
        finally:
            self._slots.release()


def train_on(runner: TrialRunner, trial: Trial) -> Trial:
    """Train on one mix, or fetch that run's stored result. A run that fails stores none."""
    kept = runner.search.result_at(trial.mix, trial.seed)
    if stored := kept.read_if_present():
        return replace(Trial(**json.loads(stored)), name=trial.name, from_cache=True)
    try:
        trial = runner.run(trial)
    except RunFailed as error:
        log.warning("It is left out, since %s", error)
        return replace(trial, error=str(error))
    kept.write(json.dumps(asdict(trial)).encode(), durable=True)
    shares = ", ".join(f"{name} {percent(share)}" for name, share in trial.mix.items())
    loss = np.mean([*trial.losses.values()])
    runner.say(f"{trial.name} ({trial.training_seconds:.0f} s): mean loss {loss:.4f} with {shares}")
    return trial


def _train_all(run: Runner, runner: TrialRunner, trials: Sequence[Trial], is_first: bool) -> list[Trial]:
    """Train one run after another here, or side by side on a cluster once one has shown that the trainer works."""
    done: list[Trial] = []
    while waiting := trials[len(done) :]:
        has_worked = not is_first or any(each.losses for each in done)
        if not has_worked and len(done) == EARLY_FAILURES:
            raise TokenmillError(f"the first {EARLY_FAILURES} runs all failed. In the last, {done[-1].error}")
        batch = waiting if runner.cluster and has_worked else waiting[:1]
        done += run.each(train_on, {each.name: (runner, each) for each in batch}).values()
    return done


@dataclass(frozen=True)
class Fit:
    law: MixingLaw
    target: dict[str, float]  # each loss's share of the mean
    trials: list[Trial]
    mix: Mix

    def mean_loss(self, trial: Trial) -> float | None:
        has_all = trial.losses.keys() >= self.target.keys()
        return sum(share * trial.losses[name] for name, share in self.target.items()) if has_all else None


def _without_losses(trial: Trial, names: Sequence[str]) -> Trial:
    if trial.losses and (lacking := [name for name in names if name not in trial.losses]):
        log.warning('%s is left out, since the trainer gave no loss "%s".', trial.name, lacking[0])
        return replace(trial, losses={}, error=f'the trainer gave no loss "{lacking[0]}".')
    return trial


def fit(search: MixSearch, by_name: Mapping[str, Trial]) -> Fit:
    names = max((list(each.losses) for each in by_name.values()), key=len)
    for name in search.target.keys() - set(names):
        raise TokenmillError(f'--target names "{name}", and the trainer gives no such loss. {suggest(name, names)}')
    trials = [_without_losses(each, names) for each in by_name.values()]
    if len(sound := [each for each in trials if each.losses]) < FEWEST_RUNS:
        error = next(each.error for each in trials if each.error)
        raise TokenmillError(
            f"only {plural(len(sound), 'run')} succeeded, and a law needs {FEWEST_RUNS}. In one, {error}"
        )
    weights = [search.target.get(name, 0) if search.target else 1 for name in names]
    law = MixingLaw.fit(
        [[*each.delivered.values()] for each in sound], [[each.losses[name] for name in names] for each in sound]
    )
    mix = search.miniature.held_to_supply(law.best([*search.miniature.supply.values()], weights))
    return Fit(law, {name: weight / sum(weights) for name, weight in zip(names, weights, strict=True)}, trials, mix)


def winner(losses: Mapping[str, Sequence[float]]) -> str | None:
    """Return the mix that beats the recipe's own by more than the seeds explain. Each has a loss for the same seeds."""
    table = np.array(list(losses.values()), np.float64)
    (mixes, seeds), means = table.shape, table.mean(axis=1) if table.size else np.zeros(len(table))
    if mixes < 2 or seeds < 2:
        return None
    freedom, unexplained = (mixes - 1) * (seeds - 1), table - means[:, None] - table.mean(axis=0) + table.mean()
    noise = np.sqrt(2 * np.sum(unexplained**2) / freedom / seeds)
    own = means[list(losses).index(OWN)]
    return (
        list(losses)[means.argmin()]
        if own - means.min() > max(_SIGNIFICANT[freedom] * noise, 1e-9 * abs(own))
        else None
    )


@dataclass(frozen=True)
class Tuning:
    search: MixSearch
    fit: Fit
    mixes: dict[str, Mix]  # those that were tried again, by their names
    confirming: list[Trial]
    losses: dict[str, list[float]]  # each one's mean loss on each fresh seed

    @property
    def winner(self) -> str | None:
        return winner(self.losses)

    @property
    def mix(self) -> Mix:
        return self.mixes[self.winner or OWN]

    @property
    def trials(self) -> list[Trial]:
        return self.fit.trials + self.confirming

    @property
    def verdict(self) -> str:
        if not self.winner:
            return (
                "No gain shown: no mix beats the recipe's own by more than the spread of the seeds, so that one stays."
            )
        own, best = (np.mean(self.losses[name]) for name in (OWN, self.winner))
        seeds = len(self.losses[OWN])
        return f"The {self.winner} mix lowers the mean loss from {own:.4f} to {best:.4f}, on {seeds} fresh seeds."

    @property
    def notes(self) -> list[str]:
        notes = [f"{each.name} failed, and is left out: {each.error}" for each in self.trials if each.error]
        misses = [
            max(abs(each.delivered[name] - each.mix[name]) for name in each.mix) for each in self.trials if each.losses
        ]
        if (miss := float(np.median(misses))) > 0.03:
            notes.append(
                f"Documents are whole, so a trial misses its mix by about {100 * miss:.0f} points. Raise --tokens."
            )
        return notes

    def as_json(self) -> dict[str, Any]:
        return {
            "mix": self.mix,
            "gain_shown": self.winner is not None,
            "stage": self.search.miniature.stage,
            "proposed": self.fit.mix,
            "rank_correlation": self.fit.law.rank_correlation([*self.fit.target.values()]),
            "confirmation": {name: {"mix": self.mixes[name], "losses": own} for name, own in self.losses.items()},
            "runs": list(map(asdict, self.trials)),
            "notes": self.notes,
        }


def run_search(run: Runner, search: MixSearch, build: Builder, say: Callable[[str], object]) -> Tuning:
    miniature = search.miniature
    with ExitStack() as stack:
        runner = TrialRunner(search, build, say, stack)
        proposed = {digest(mix): mix for mix in map(miniature.proposed, range(search.runs))}
        trials = [Trial(f"run {number}", mix, 0) for number, mix in enumerate(proposed.values(), 1)]
        fitted = run.one(fit, search, {each.name: each for each in _train_all(run, runner, trials, is_first=True)})
        mixes = {OWN: miniature.own_mix}
        for name, mix in ((TUNED, fitted.mix), (PROPORTIONAL, miniature.proportional_mix)):
            if all(max(abs(mix[source] - other[source]) for source in mix) > 0.002 for other in mixes.values()):
                mixes[name] = mix
        trials = [
            Trial(f"{name} mix, seed {seed}", mix, seed) for seed in CONFIRMING_SEEDS for name, mix in mixes.items()
        ]
        confirming = _train_all(run, runner, trials, is_first=False)
    by_seed = [[fitted.mean_loss(each) for each in confirming if each.seed == seed] for seed in CONFIRMING_SEEDS]
    whole: list[Any] = [losses for losses in by_seed if None not in losses]
    return Tuning(
        search, fitted, mixes, confirming, {name: [each[n] for each in whole] for n, name in enumerate(mixes)}
    )
