"""A short slice of benchmarks/soak.py, and proof that it can fail."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

SOAK = Path(__file__).parents[2] / "benchmarks" / "soak.py"

pytestmark = pytest.mark.slow


def soak(arguments):
    return subprocess.run([sys.executable, SOAK, *arguments.split()], capture_output=True, text=True, timeout=400)


def test_a_round_on_each_storage_and_executor_finds_no_wrong_byte(s3_server):
    run = soak(f"--round 0 7 1 4 3 --per-round 2 --lanes 4 --s3-port {s3_server.port}")
    assert run.returncode == 0, run.stdout + run.stderr
    rows = [map(int, row.split()) for row in re.findall(r"^[a-z-]+((?: +\d+){6})$", run.stdout, re.MULTILINE)]
    assert sum(sum(column) > 0 for column in zip(*rows, strict=True)) == 5, run.stdout


def test_without_the_fence_a_suspended_builder_spoils_its_successor_s_build():
    run = soak("--without fence --only suspend --storage disk --executor threads --per-round 2 --lanes 4 --faults 80")
    assert run.returncode == 1
    assert re.search("Violation: (under a complete manifest|a loader served)", run.stderr), run.stderr
    assert re.search(r"Repeat it with: python benchmarks/soak.py --round \d+ .*--without fence", run.stdout)
