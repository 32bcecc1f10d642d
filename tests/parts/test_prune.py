import os
import subprocess
import sys
import time

import pytest

from tests.support.project import sentences
from tokenmill.cli.console import parse_size
from tokenmill.errors import TokenmillError, redact
from tokenmill.parts.prune import parse_age
from tokenmill.storage.location import scratch_folder


@pytest.mark.slow
def test_prune_by_age_and_size_with_a_dry_run(project):
    def cached():
        return len(list(project.folder.glob("cache/parts/*/*.part")))

    def cache(*arguments):
        return project.command("cache", *arguments, "--cache", "cache").stdout

    sources = {name: project.write(f"{name}.jsonl", sentences(100, prefix=name)) for name in "abc"}
    project.build(sources)
    for path in project.folder.glob("cache/parts/*/*"):
        os.utime(path, (time.time() - 40 * 86400,) * 2)
    project.build({"a": sources["a"], "b": sources["b"]})  # which counts as a use
    project.write("cache/parts/notes.txt", "not ours")

    assert "3 parts" in cache("ls")
    assert "1 part," in cache("prune", "--older-than", "30d", "--dry-run")
    assert cached() == 3
    cache("prune", "--older-than", "30d")
    assert project.build({"b": sources["b"], "a": sources["a"]}).tokenized == 0
    assert cached() == 2
    cache("prune", "--max-size", "40kB")
    assert cached() == 1
    assert (project.folder / "cache/parts/notes.txt").exists()


def test_prune_clears_what_a_killed_run_left_and_spares_a_live_one(project, s3, s3_server, monkeypatch):
    monkeypatch.setenv("TOKENMILL_HOME", str(project.folder / "home"))
    script = f"""
import sys
from tokenmill.storage.location import Location
from tokenmill.storage.sync import owner_name
from tokenmill.storage.staging import staging_folder
from tokenmill.storage.writer import FileWriter
Location.of("cache/parts/ab/{"ab" * 16}.part." + owner_name() + ".tmp").write(b"half")
with staging_folder(Location("{s3}")) as folder:
    FileWriter(folder / "train.bin")._file._start_sending(0)
    print(flush=True)
    sys.stdin.read()
"""

    def left():
        started = s3_server.fs.call_s3("list_multipart_uploads", Bucket="tests", Prefix=s3.split("/")[-1])
        found = s3_server.fs.find(s3), started.get("Uploads"), list(project.folder.glob("cache/parts/*/*"))
        return [*map(bool, found), bool(scratch_folder().children())]

    with subprocess.Popen([sys.executable, "-c", script], cwd=project.folder, stdin=-1, stdout=-1) as run:
        run.stdout.readline()
        project.command("cache", "prune", "--cache", "cache")
        assert all(left())
        run.kill()
    assert "2 leftovers" in project.command("cache", "prune", "--cache", "cache").stdout
    assert not any(left())


def test_ages_and_sizes():
    assert [parse_age(text) for text in ("30d", "12 hours", "1.5W")] == [2_592_000, 43_200, 907_200]
    assert [parse_size("--max-size", text) for text in ("50GB", "1 KiB", "2m", "0")] == [50 * 10**9, 1024, 2_000_000, 0]
    with pytest.raises(TokenmillError, match="not an age"):
        parse_age("30")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("read s3://key:se/cr+et@bucket/a.", "read s3://bucket/a."),
        ("'https://token@host:80/a?X-Amz-Signature=abc&b=1', then", "'https://host:80/a', then"),
        ("http://user:p@ss@host/a", "http://host/a"),
        ("abfs://container@account/a", "abfs://container@account/a"),
        (
            "http://host:80/datasets/a@main/b and s3://bucket/a?.txt",
            "http://host:80/datasets/a@main/b and s3://bucket/a?.txt",
        ),
    ],
)
def test_credentials_are_taken_out_of_urls(text, shown):
    assert redact(text) == shown
