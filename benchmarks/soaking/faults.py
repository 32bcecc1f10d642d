"""The faults. Each strikes one build, and says whether it landed: a build may end before the chosen moment."""

import random
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from threading import Event

import psutil

from soaking.actors import Actor, Outcome
from soaking.checks import require
from soaking.guards import LEASE_SECONDS
from soaking.scene import Scene
from soaking.tripwire import S3_ERRORS, Moment


@dataclass(frozen=True)
class Strike:
    scene: Scene
    chance: random.Random
    variant: int  # the recipe to build
    other: int  # the one for a second builder

    def hold(self) -> bool:
        return self.scene.build_until(self.variant, self.scene.draw_moment(self.chance))

    def hold_worker(self) -> bool:
        """While it makes parts, which takes a few steps on disk and a few dozen requests on S3."""
        self.scene.cache.remove_folder()
        steps = self.chance.randrange(30 if self.scene.root.is_s3 else 6)
        return self.scene.build_until(self.variant, Moment("start", steps), in_worker=True)

    def survive(self, how: str = "go") -> None:
        self.scene.go_on(how)
        outcome = self.scene.outcome()
        require(outcome.kind == "built", f"the build should have outlasted this fault: {outcome.message}")


def kill(strike: Strike) -> bool:
    if held := strike.hold():
        strike.scene.builder.kill()
        strike.scene.go_on(strike.chance.choice(["go", "drop the request"]))
    strike.scene.outcome()
    return held


def kill_process(strike: Strike) -> bool:
    """Kill one of the builder's worker processes, a moment after the first has started."""
    strike.scene.cache.remove_folder()
    delay, ended = strike.chance.uniform(0, 2), Event()

    def strike_down() -> bool:
        while not strike.scene.builder.children() and not ended.wait(0.01):
            pass
        with suppress(psutil.Error, IndexError):
            if not ended.wait(delay):
                strike.scene.builder.children()[0].kill()
                return True
        return False

    with ThreadPoolExecutor(1) as beside:
        landed = beside.submit(strike_down)
        try:
            strike.scene.build(strike.variant)
        finally:
            ended.set()
    return landed.result()


def interrupt(strike: Strike) -> bool:
    if held := strike.hold():
        strike.scene.builder.signal(signal.SIGINT)
        strike.scene.go_on()
    interrupted = strike.scene.outcome().kind == "interrupted"
    strike.scene.builder.kill()
    return held and interrupted


def _took_turns(outcome: Outcome) -> None:
    """With so short a lease, a builder on a busy machine may lose its lock though it never slept."""
    fair = outcome.kind == "built" or any(words in outcome.message for words in ("lost the lock", "another process"))
    require(fair, f"one of two builders failed: {outcome.message}")


def _finish_rival(rival: Actor) -> None:
    _took_turns(outcome := rival.reply())
    if outcome.kind != "built":
        rival.kill()


def suspend(strike: Strike) -> bool:
    """The builder sleeps while another publishes. It wakes, and may be killed before it can put anything right."""
    scene = strike.scene
    if held := strike.hold():
        scene.builder.signal(signal.SIGSTOP)
        _finish_rival(scene.start_rival(strike.other))
        scene.go_on()
        scene.builder.signal(signal.SIGCONT)
        if strike.chance.random() < 0.8:
            time.sleep(strike.chance.uniform(0.02, 0.4))
            scene.builder.kill()
    if (outcome := scene.outcome()).kind != "killed":
        _took_turns(outcome)
    return held


def second_builder(strike: Strike) -> bool:
    if held := strike.hold():
        rival = strike.scene.start_rival(strike.other)
        time.sleep(strike.chance.uniform(0, LEASE_SECONDS / 3))
        strike.scene.go_on()
        _finish_rival(rival)
    _took_turns(strike.scene.outcome())
    return held


def full_disk(strike: Strike) -> bool:
    """It has landed only if a write was refused."""
    scene = strike.scene
    scene.build_until(strike.variant, scene.draw_moment(strike.chance, ("start", "lock")))
    scene.go_on("full" if scene.root.is_s3 else strike.chance.choice(["full", "short"]))
    refused = scene.outcome().kind == "refused"
    scene.builder.kill()  # and its limit with it
    return refused


def _reply_fault(*ways: str) -> Callable[[Strike], bool]:
    def fault(strike: Strike) -> bool:
        held = strike.hold()
        strike.survive(strike.chance.choice(ways))
        return held

    return fault


def slow_reply(strike: Strike) -> bool:
    if held := strike.hold():
        time.sleep(strike.chance.uniform(0.1, 1.5 * LEASE_SECONDS))
    strike.survive()
    return held


def damage_cache(strike: Strike) -> bool:
    """It has landed only if the build met the damage, and so wrote that file again."""
    scene, chance = strike.scene, strike.chance
    scene.build_until(strike.variant, Moment("start", chance.randrange(12)))
    names = sorted(name for name in (scene.cache / "parts").files_below() if not name.endswith(".tmp"))
    damaged = {}
    for name in chance.sample(names, min(len(names), chance.randint(1, 3))):
        file = scene.cache / "parts" / name
        data = file.read_if_present() or b"."
        at = chance.randrange(len(data))
        flipped = data[:at] + bytes([data[at] ^ 1 << chance.randrange(8)]) + data[at + 1 :]
        damaged[file] = chance.choice([flipped, flipped, data[:at], bytes(len(data)), None])
        file.remove() if damaged[file] is None else file.write(damaged[file])
    strike.survive()
    return any(file.read_if_present() not in (data, None) for file, data in damaged.items())


def kill_worker(strike: Strike) -> bool:
    if held := strike.hold_worker():
        strike.scene.worker.kill()
        strike.scene.go_on()
        strike.scene.replace_the_dead()
    strike.survive()
    return held


def suspend_worker(strike: Strike) -> bool:
    if held := strike.hold_worker():
        strike.scene.worker.signal(signal.SIGSTOP)
        strike.scene.go_on()
        time.sleep(strike.chance.uniform(0.1, 0.6))
        strike.scene.worker.signal(signal.SIGCONT)
    strike.survive()
    return held


@dataclass(frozen=True)
class Fault:
    strike: Callable[[Strike], bool]
    weight: int
    needs: str | None = None  # s3 or dask


FAULTS = {
    "kill": Fault(kill, 5),
    "interrupt": Fault(interrupt, 2),
    "suspend": Fault(suspend, 3),
    "second-builder": Fault(second_builder, 2),
    "full-disk": Fault(full_disk, 3),
    "damaged-cache": Fault(damage_cache, 3),
    "dropped-reply": Fault(_reply_fault("drop the request", "drop the reply", "drop the reply"), 4, "s3"),
    "repeated-request": Fault(_reply_fault("repeat"), 3, "s3"),
    "error-reply": Fault(_reply_fault(*S3_ERRORS), 2, "s3"),
    "slow-reply": Fault(slow_reply, 2, "s3"),
    "kill-process": Fault(kill_process, 6, "processes"),
    "kill-worker": Fault(kill_worker, 4, "dask"),
    "suspend-worker": Fault(suspend_worker, 2, "dask"),
}
