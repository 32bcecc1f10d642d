"""The guides and the examples run as they are written, but for `--direct`, which saves Prefect's start-up."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.docs.pages import ROOT, blocks
from tests.support.project import Built

pytestmark = pytest.mark.slow


@pytest.fixture
def shell(tmp_path, monkeypatch):
    commands = tmp_path / "bin"
    commands.mkdir()
    (commands / "tokenmill").write_text(
        f'#!/bin/sh\ncase $1 in build|demo) set -- "$@" --direct;; esac\nexec "{sys.executable}" -m tokenmill "$@"\n'
    )
    (commands / "tokenmill").chmod(0o755)
    monkeypatch.setenv("PATH", os.pathsep.join([str(commands), str(Path(sys.executable).parent), os.environ["PATH"]]))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # torch's threads spin while other tests hold the cores
    monkeypatch.chdir(tmp_path)

    def run(script):
        done = subprocess.run(["bash", "-ec", script], capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stdout + done.stderr
        assert not re.search(r"(?im)^warning", done.stdout + done.stderr), done.stdout + done.stderr
        return done.stdout

    return run


@pytest.mark.parametrize("guide", ["ablations", "trouble", "sharing"])
def test_a_guide_runs_from_top_to_bottom_with_no_warning(shell, guide):
    names = {}
    for kind, text in blocks(ROOT / f"docs/{guide}.md"):
        if kind == "yaml":
            Path(text.split()[1]).write_text(text)
        elif kind == "python":
            exec(text, names)
        else:
            shell(text)


def example_commands(shell, guide):
    shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("out", "raw"))
    return shell("".join(text for _, text in blocks(ROOT / f"docs/{guide}.md", "sh") if "examples/" in text))


def test_a_threshold_is_tuned_as_the_cleaning_guide_says(shell):
    printed = example_commands(shell, "cleaning")
    assert "200 gopher" in printed and "Units: 0 tokenized" in printed
    assert Built("examples/crawl/out").sources["web"]["dropped"]["gopher"] < 110


def test_text_and_then_chat_trains(shell):
    pytest.importorskip("torch")
    printed = example_commands(shell, "chat")
    assert "⟦" in printed and "nan" not in printed
    assert float(re.search(r"validation loss .* chat (\d+\.\d+)", printed)[1]) < 7


def test_a_run_changes_course(shell):
    pytest.importorskip("torch")
    printed = shell(f"bash {ROOT}/examples/change_course/run.sh")
    first, then = Built("change-course/out/first"), Built("change-course/out/next")
    assert then.sources["library"]["dropped"]["served"] and then.sources["web"]["delivered"]["train"] >= 60_000
    assert then.data("val") == first.data("val")
    losses = [float(each) for each in re.findall(r"validation +loss (\d+\.\d+)", printed)]
    assert len(losses) == 2 and losses[1] < losses[0] < 4


def test_the_whole_path_from_raw_files_to_a_model(shell):
    pytest.importorskip("torch")
    printed = shell(f"bash {ROOT}/examples/whole_path/run.sh")
    first, then = Built("whole-path/out/first"), Built("whole-path/out/next")
    assert {"language", "gopher", "repetition", "fineweb", "near_duplicate"} <= first.sources["web"]["dropped"].keys()
    assert (first.manifest["vocab_size"], first.manifest["format_version"]) == (512, 2)
    assert all(then.sources[name]["dropped"]["served"] for name in ("web", "chats"))
    assert then.data("val") == first.data("val")
    losses = [float(each) for each in re.findall(r"validation +loss (\d+\.\d+)", printed)]
    assert len(losses) == 2 and losses[1] < losses[0] < 5
