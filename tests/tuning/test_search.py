"""`tokenmill tune-mix`, with trainers that read the trial and work out a loss."""

import json
import random
import shlex
import signal
import sys
from collections import Counter

import pytest
import yaml

from tests.support.project import Built, finish, sentences
from tests.support.servers import wait_for

BEST = {"a": 0.2, "b": 0.3, "c": 0.5}
TRAINER = """
import json, math, os, random, shutil, sys, time
build, seed = os.environ["TOKENMILL_BUILD"], int(os.environ["TOKENMILL_SEED"])
manifest = json.load(open(build + "/manifest.json"))
tokens = manifest["splits"]["train"]["spans"][-1]["delivered"]
with open("runs.log", "a") as log:
    print(manifest["id"], seed, manifest["files"]["val.bin"]["sha256"], file=log)
count = len(open("runs.log").readlines())
while count == int(os.environ.get("HOLD", 0)):
    time.sleep(0.05)
if count == int(os.environ.get("FAIL", 0)) or "fail" in sys.argv:
    sys.exit("out of memory")
if count == 1:
    shutil.copytree(build, "first", dirs_exist_ok=True)
noise = random.Random(manifest["id"] + str(seed))
shares = {name: tokens.get(name, 0) / sum(tokens.values()) for name in "abc"}
losses = {name: -best * math.log(shares[name] + 0.01) * ("noise" not in sys.argv) for name, best in %r.items()}
with open(os.environ["TOKENMILL_RESULT"], "w") as result:
    json.dump({name: loss + noise.gauss(0, 0.001) for name, loss in losses.items()}, result)
"""


@pytest.fixture
def tune(project):
    project.write("train.py", TRAINER % BEST)
    sources = {name: {"path": project.write(f"data/{name}.jsonl", sentences(3000, prefix=name))} for name in BEST}

    def arguments(*flags, mode="", each=None, stages=None, to="tuned.yaml"):
        stages = stages or [{"name": "main", "tokens": 300_000, "mix": {"a": "70%", "b": "20%", "c": "10%"}}]
        own = {name: source | (each or {}).get(name, {}) for name, source in sources.items()}
        project.recipe(own, stages=stages, shuffle=True, validation="1%")
        command = f"{shlex.quote(sys.executable)} -S train.py {mode}"
        return (
            "tune-mix",
            "recipe.yaml",
            "--to",
            to,
            "--train",
            command,
            "--tokens",
            "30k",
            "--runs",
            "10",
            "--json",
            *flags,
        )

    return arguments


def logged(project):
    return [line.split() for line in (project.folder / "runs.log").read_text().splitlines()]


def test_it_comes_near_the_best_mix_and_writes_a_recipe_that_builds_from_another_folder(project, tune):
    arguments = tune("--direct", to="elsewhere/tuned.yaml")
    before = (project.folder / "recipe.yaml").read_bytes()
    done = project.command(*arguments, environment={"FAIL": "3"})
    found = json.loads(done.stdout)
    assert found["gain_shown"] and found["mix"] == pytest.approx(BEST, abs=0.03)
    assert "it will cost 660k tokens of training" in done.stderr.splitlines()[0]
    assert found["notes"] == ["run 3 failed, and is left out: the trainer ended with status 1: out of memory"]
    assert len({val for _, _, val in logged(project)}) == 1
    assert Counter(seed for _, seed, _ in logged(project)) == {"0": 10, "1": 3, "2": 3, "3": 3, "4": 3}
    assert (project.folder / "recipe.yaml").read_bytes() == before and not (project.folder / "out").exists()
    assert not list(project.folder.glob("cache/searches/*/builds/*"))
    built = project.run(str(project.folder / "elsewhere/tuned.yaml"))
    shares = {name: source["delivered"]["train"] / 300_000 for name, source in built.sources.items()}
    assert shares == pytest.approx(found["mix"], abs=0.002) and not built.tokenized
    assert (project.folder / "elsewhere/tuned.html").read_text().count("<circle") == 9 * (9 + 4) + 12

    other = json.loads(project.command(*arguments, "--target", "a=1").stdout)
    assert other["mix"]["a"] > 0.95


@pytest.mark.slow
def test_a_trial_repeats_a_source_as_the_real_build_would_and_the_mix_is_held_to_the_supply(project, tune):
    project.write("data/c.jsonl", small := sentences(150, prefix="c"))
    stages = [
        {"name": "warm", "mix": {"a": 100_000}},
        {"name": "main", "mix": {"a": 150_000, "b": 100_000, "c": 50_000}},
    ]
    found = json.loads(project.command(*tune("--direct", each={"c": {"max_epochs": 4}}, stages=stages)).stdout)
    supply = sum(len(text) + 1 for text in small)
    first = Built(project.folder / "first")
    own = [text for text in first.texts() if text[0] == "c"]
    assert len(own) / len(set(own)) == pytest.approx(50_000 / supply, rel=0.15)
    assert [span["end"] for span in first.manifest["splits"]["train"]["spans"]] == pytest.approx(
        [7500, 30_000], rel=0.04
    )
    assert first.manifest["splits"]["val"]["spans"][0]["text_bytes"] == sum(
        len(t) for t in first.texts("val") if t[0] == "a"
    )
    assert 0.85 * 4 * supply / 300_000 < found["mix"]["c"] <= 4 * supply / 300_000
    assert yaml.safe_load((project.folder / "tuned.yaml").read_text())["stages"][0] == stages[0]
    assert project.run(str(project.folder / "tuned.yaml")).sources["c"]["epochs"] <= 4


@pytest.mark.slow
def test_a_killed_search_repeats_no_run_and_noise_shows_no_gain(project, tune):
    arguments = tune("--direct", mode="noise")
    search = project.start(*arguments, environment={"HOLD": "5"})
    wait_for(lambda: (project.folder / "runs.log").exists() and len(logged(project)) == 5, "the fifth run")
    search.send_signal(signal.SIGINT)
    finish(search, ok=False)
    found = json.loads(project.command(*arguments).stdout)
    assert sorted(Counter((id_, seed) for id_, seed, _ in logged(project)).values())[-2:] == [1, 2]
    assert (found["gain_shown"], found["mix"]) == (False, pytest.approx({"a": 0.7, "b": 0.2, "c": 0.1}))
    assert "No gain shown" in (project.folder / "tuned.html").read_text()
    own, tuned = (yaml.safe_load((project.folder / name).read_text()) for name in ("recipe.yaml", "tuned.yaml"))
    assert own["stages"] == tuned["stages"] and own["output"] != tuned["output"]


@pytest.mark.parametrize(
    ("flags", "keys", "said"),
    [
        ([], {"mode": "fail"}, "the first 3 runs all failed"),
        ([], {"to": "recipe.yaml"}, "replaces only what it wrote"),
        ([], {"stages": "mixed"}, "takes about all that its sources can give"),
        (["--stage", "mian"], {}, 'Did you mean "main"'),
        (["--target", "a"], {}, "as in code=2"),
    ],
)
def test_what_cannot_be_searched_is_said(project, tune, flags, keys, said):
    assert said in project.command(*tune("--direct", *flags, **keys), ok=False).stderr


@pytest.mark.slow
def test_the_flow_spreads_its_runs_over_dask(project, tune, cluster):
    cluster.add_worker(), cluster.add_worker()
    with cluster.client(workers=2) as client:
        found = json.loads(project.command(*tune("--dask", cluster.address)).stdout)
        counts = client.run(lambda dask_worker: dask_worker.state.executed_count).values()
    assert found["gain_shown"] and min(counts) > 0 and sum(counts) == 22


@pytest.mark.slow
def test_the_built_in_trainer_scores_bits_for_each_byte(project):
    pytest.importorskip("torch")
    from tokenmill.tuning.trial import TrainCommand, train

    chance = random.Random(0)
    coins = ["".join(chance.choices("ab", k=300)) for _ in range(300)]
    sources = {
        "coins": project.write("coins.jsonl", coins),
        "loop": project.write("loop.jsonl", ["xyzé" * n for n in range(40, 140)]),
    }
    built = project.build(sources, shuffle=True, stages="mixed", validation={"coins": 3000, "loop": 3000})
    losses = train(TrainCommand(None, str(project.folder)), str(built.folder), 0)
    assert losses["coins"] == pytest.approx(1, abs=0.12) and losses["loop"] < 0.2
