"""A round: one random project, and one fault after another with the checks after each. Its seed decides it all.

Only the timing of threads is left to chance, so a repeated round may meet a neighbouring step.
"""

import random
import shutil
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from soaking.checks import SteadyReader, check_files, check_nothing_is_left, read_through, require
from soaking.faults import FAULTS, Strike
from soaking.scene import Scene

ROUND_FAULTS = 12
S3_SHARE = 0.25
DASK_SHARE = 0.25


@dataclass(frozen=True)
class Settings:
    folder: Path
    s3_port: int | None
    per_round: int
    storage: str | None
    executor: str | None
    only: str | None
    without: str | None


def play_round(seed: int, settings: Settings) -> Counter[tuple[str, ...]]:
    chance, folder = random.Random(seed), settings.folder / str(seed)
    needs = FAULTS[settings.only].needs if settings.only else None
    drawn = chance.random() < S3_SHARE or needs == "s3", chance.random() < DASK_SHARE or needs == "dask"
    storage = settings.storage or ("s3" if drawn[0] else "disk")
    executor = settings.executor or (
        "dask" if drawn[1] else "processes" if seed % 5 == 3 or needs == "processes" else "threads"
    )
    kinds = [name for name, fault in FAULTS.items() if fault.needs in (None, storage, executor)]
    kinds = [name for name in kinds if settings.only in (None, name)]
    require(kinds, f"{settings.only} needs {needs}")
    tally: Counter[tuple[str, ...]] = Counter({("round",): 1})
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        port = settings.s3_port if storage == "s3" else None
        scene = Scene(chance, folder, port, executor, settings.without, stack)
        scene.build(standing := 0)
        reader = SteadyReader(scene.root.url, scene.clean, 0.4 if port else 0.05)
        reader.start()
        stack.callback(reader.stop)
        for number in range(settings.per_round):
            (kind,) = chance.choices(kinds, [FAULTS[name].weight for name in kinds])
            variant, other = chance.sample([n for n in range(len(scene.recipes)) if n != standing], 2)
            # Its own generator, so that a fault which does not land leaves the next ones as they were.
            strike = Strike(scene, random.Random(chance.random()), variant, other)
            try:
                if found := _try(kind, strike, standing):
                    tally.update([("fault", kind, f"{storage}, {executor}"), ("after", found)])
                reader.check()
            except Exception as error:
                error.add_note(f"At fault {number + 1} of round {seed}: {kind}, on {storage} and {executor}.")
                raise
            standing = variant
    reader.check()
    return tally + Counter({("pass", name): count for name, count in reader.passes.items()})


def _try(kind: str, strike: Strike, standing: int) -> str | None:
    """What a reader found after the fault, or None if it did not land."""
    scene = strike.scene
    if kind != "damaged-cache" and strike.chance.random() < 0.4:
        scene.cache.remove_folder()
    landed = FAULTS[kind].strike(strike)
    scene.settle()

    # S3 cannot take back a DELETE that is on its way, and a sleeper's may hit a name that its successor uses too.
    two_builders = kind in ("suspend", "second-builder")
    found = check_files(scene.root, scene.clean, may_lack_a_file=two_builders and scene.root.is_s3)
    allowed = [standing, strike.variant, *[strike.other] * two_builders]
    require(found is None or any(found is scene.clean[n] for n in allowed), "a build stands that nobody made")
    served = read_through(scene.root.url, scene.clean)
    require(found is None or served is found, "the build is whole, and a loader does not serve it")

    scene.build(strike.variant)
    require(check_files(scene.root, scene.clean) is scene.clean[strike.variant], "a rerun did not give its build")
    check_nothing_is_left(scene.root, scene.cache, scene.home)
    after = "a refusal" if found is None else "the old build" if found is scene.clean[standing] else "a new build"
    return after if landed else None
