"""One project with its processes and its proxy, and the means to stop a build of it at a chosen moment."""

import multiprocessing
import random
import uuid
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from soaking import actors
from soaking.actors import PATIENCE_SECONDS, Actor, Outcome, Surroundings
from soaking.checks import CleanBuild, require
from soaking.recipes import random_recipes
from soaking.tripwire import ANCHORS, Moment, Tripwire, WatchedProxy
from tests.support.servers import wait_for
from tokenmill.storage.location import Location


class Scene:
    def __init__(
        self,
        chance: random.Random,
        folder: Path,
        s3_port: int | None,
        executor: str,
        without: str | None,
        stack: ExitStack,
    ) -> None:
        self._folder, self._stack = folder, stack
        self.recipes = random_recipes(chance, folder / "inputs", large=bool(s3_port) and chance.random() < 0.25)
        local = Location.of(folder / "storage")
        storage = Location(f"s3://tests/soak-{uuid.uuid4().hex}") if s3_port else local
        stack.callback(storage.remove_folder)
        self.root, self.home = storage / "out", local / "home"
        self.cache = (storage if chance.random() < 0.3 else local) / "cache"
        self._output = self.root.url + ("/{id}" if chance.random() < 0.2 else "")
        # Each new process would spend longer on probing the accelerator than on its build.
        self._options = {"workers": chance.randint(1, 3), "accelerator": chance.random() < 0.15}
        self._options["workers"] += executor == "processes"
        surroundings = Surroundings(local.url, {"TOKENMILL_HOME": self.home.url}, without, executor == "processes")
        self._direct = self._watched = surroundings
        self._proxy: WatchedProxy | None = None
        if s3_port:
            self._proxy_line, line = multiprocessing.Pipe()
            self._proxy_wire = Tripwire(line)
            self._proxy = WatchedProxy(s3_port, self._proxy_wire)
            stack.callback(self._proxy.close)
            environment = self._direct.environment | {"AWS_ENDPOINT_URL": self._proxy.url}
            self._watched = replace(self._direct, environment=environment)

        self.builder = self._start(actors.builder, self._watched)
        self._rival: Actor | None = None
        self.clean = [self._clean_build(number) for number in range(len(self.recipes))]
        self.worker: Actor | None = None
        self._dask = self._start(actors.scheduler, self._direct).reply() if executor == "dask" else None
        self.replace_the_dead()
        self._held: Connection | None = None
        self._steps: Counter[str] = Counter()

    def _start(self, role: Any, surroundings: Surroundings, *arguments: Any) -> Actor:
        actor = Actor(role, surroundings, *arguments)
        self._stack.callback(actor.kill)
        return actor

    def _clean_build(self, number: int) -> CleanBuild:
        output, cache = self._folder / f"clean/{number}", self._folder / f"clean/cache-{number}"
        outcome = self.builder.ask(
            self.recipes[number] | {"output": str(output), "cache": str(cache)}, self._options, None
        )
        require(outcome.kind == "built", f"with no fault, the build failed: {outcome.message}")
        return CleanBuild.at(output)

    def replace_the_dead(self) -> None:
        if not self.builder.alive:
            self.builder = self._start(actors.builder, self._watched)
        if self._dask and not (self.worker and self.worker.alive):
            self.worker = self._start(actors.worker, self._watched, self._dask, str(self._folder / "dask"))
            self.worker.ask(None)

    def _order(self, variant: int, moment: Moment | None, dask: str | None) -> tuple[Any, ...]:
        recipe = self.recipes[variant] | {"output": self._output, "cache": self.cache.url}
        return recipe, self._options | {"dask": dask}, moment

    def build(self, variant: int) -> None:
        """With no fault. The first such build tells how many steps a build has."""
        self.settle()
        outcome = self.builder.ask(*self._order(variant, None, self._dask))
        require(outcome.kind == "built", f"a rerun failed: {outcome.message}")
        self._steps = self._steps or Counter(self._proxy_wire.steps if self._proxy else outcome.steps)

    def draw_moment(self, chance: random.Random, anchors: tuple[str, ...] = (*ANCHORS, "mark")) -> Moment:
        anchor = chance.choice(anchors)
        return Moment(anchor, int(chance.random() * self._steps[anchor]))

    def build_until(self, variant: int, moment: Moment, in_worker: bool = False) -> bool:
        """Start a build. True once it is held at the moment, and False if it ends first."""
        self.settle()
        if self._proxy:
            line = self._proxy_line
            self._proxy_wire.arm(moment)
        elif in_worker and self.worker:
            line = self.worker.line
            self.worker.ask(moment)
        else:
            line = self.builder.line
        self.builder.orders.send(self._order(variant, moment if line is self.builder.line else None, self._dask))
        ready = wait([line, self.builder.orders], PATIENCE_SECONDS)
        require(ready, f"the build has hung for {PATIENCE_SECONDS} s")
        self._held = line if line in ready else None
        return self._held is not None and bool(line.recv())

    def go_on(self, how: str = "go") -> None:
        if self._held:
            with suppress(OSError):  # it has been killed
                self._held.send(how)
        self._held = None

    def outcome(self) -> Outcome:
        """A process whose build has failed ends, as the command's would."""
        outcome = self.builder.reply() if self.builder.alive else Outcome("killed")
        if outcome.kind != "built":
            self.builder.kill()
        require(outcome.kind != "crashed", f"the build ended in a traceback:\n{outcome.message}")
        return outcome

    def start_rival(self, variant: int) -> Actor:
        if not (self._rival and self._rival.alive):
            self._rival = self._start(actors.builder, self._direct)
        self._rival.orders.send(self._order(variant, None, None))
        return self._rival

    def settle(self) -> None:
        """Wait for what a dead builder had already asked of the worker and of S3."""
        self.go_on()
        if self._proxy:
            self._proxy_wire.arm(None)
        self.replace_the_dead()
        if self.worker:
            self.worker.ask(None)
        if proxy := self._proxy:
            wait_for(lambda: not proxy.under_way, "the proxy's last requests")
