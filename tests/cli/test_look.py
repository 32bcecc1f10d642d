"""The commands that read a build, run as a user runs them."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest

from tests.audit.builds import build, write_jsonl
from tokenmill.format.manifest import PIECE
from tokenmill.loader import Loader


def run(*arguments, status=0):
    command = [sys.executable, "-m", "tokenmill", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result.stderr if status else result.stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return build(tmp_path_factory.mktemp("look"))


def test_inspect(built):
    shown = run("inspect", built)
    assert all(expected in shown for expected in (built.manifest["id"], "anneal", "code.jsonl, row "))


def test_diff(built):
    assert "seed: 0 -> 1" in run("diff", built, build(built.path.parent, "other", seed=1))


def test_verify(built, tmp_path):
    assert f"{built} is intact" in run("verify", built)
    damaged = built.copy(tmp_path)
    damaged.flip("val.bin")
    assert "val.bin is damaged" in run("verify", damaged, status=1)


def test_trace_a_token(built):
    found = json.loads(run("trace", built, "--token", 12345, "--json"))
    tokens = built.encode(built.text(found["source"], found["file"], found["row"]))
    assert built.tokens()[12345 - found["start"] :][: len(tokens)].tolist() == tokens
    assert f"{found['file']}, row {found['row']}\n" in run("trace", built, "--token", 12345)


def test_trace_a_step(built):
    options = {
        "batch_size": 2,
        "seq_len": 32,
        "order": "shuffled",
        "seed": 4,
        "rank": 1,
        "world_size": 2,
        "epochs": 2,
    }
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    documents = json.loads(run("trace", built, "--step", 150, *flags, "--json"))["documents"]
    x, y = list(Loader(built.path, **options))[150]
    tokens = [built.encode(built.text(d["source"], d["file"], d["row"]))[d["start"] : d["end"]] for d in documents]
    assert np.concatenate(tokens).tolist() == np.hstack([x[:, :1], y]).ravel().tolist()
    assert "sequence 1 of the batch" in run("trace", built, "--step", 150, *flags)


def test_trace_takes_repeats_ranges_and_counts(built):
    shown = run("trace", built, "--step", 20, "--step", "22-23", "--batch-size", 1, "--seq-len", 8, "--skip-steps", 22)
    assert re.findall(r"── step (\d+)(, which the run skips)?", shown) == [
        ("20", ""),
        ("22", ", which the run skips"),
        ("23", ""),
    ]
    assert run("trace", built, "--token", "1k", "--token", "1.5k").count("▶") == 2


def test_trace_a_document_of_a_blend(built):
    other = build(built.path.parent, "other", seed=1)
    flags = ["--batch-size", 1, "--seq-len", 5000, "--order", "sequential"]
    loader = Loader({str(built): 1, str(other): 1}, batch_size=1, seq_len=5000, order="sequential")
    (step,) = (step for step in (0, 1) if loader.window_builds(step) == [str(other)])
    assert f"Served at 1 step: {step}\n" in run(
        "trace", f"{built}=1", f"{other}=1", "--document", 0, "--member", other, *flags
    )


def test_inspect_as_json(built):
    assert json.loads(run("inspect", built, "--json"))["id"] == built.manifest["id"]
    record = json.loads(run("inspect", built, "--dropped", "unused", "--source", "web", "--json"))
    assert record["documents"] == built.manifest["sources"]["web"]["dropped"]["unused"]


def test_trace_prints_no_control_character_and_tells_padding(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["\x1b[2J\x9b[red]"])
    built = build(tmp_path, sources={"a": {"path": path}}, packing={"best_fit": 64})
    assert "\\x1b[2J\\x9b[red]" in run("trace", built, "--window", 0)
    end = np.fromfile(built.path / "train.pieces.bin", PIECE)["length"][0]
    found = json.loads(run("trace", built, "--token", end, "--json"))
    assert (found["padding"], found["source"], found["row"]) == (True, None, None)


def test_export(built, tmp_path):
    assert "02-anneal/train.idx" in run("export", built, "--format", "megatron", "--to", tmp_path, "--per-stage")
    stages = [np.fromfile(path, "<u2") for path in sorted(tmp_path.glob("*/train.bin"))]
    assert np.concatenate(stages).tolist() == built.tokens().tolist()


def test_a_folder_with_no_build(tmp_path):
    assert "there is no build" in run("inspect", tmp_path, status=1)
