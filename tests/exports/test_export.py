"""What every export promises: all or nothing, and nothing replaced."""

import pytest

from tests.audit.builds import build, write_jsonl
from tokenmill import TokenmillError
from tokenmill.exports.export import FORMATS, export
from tokenmill.format import files
from tokenmill.storage.location import Location


def contents(folder):
    location = Location.of(folder)
    return {name: (location / name).read() for name in location.files_below()}


@pytest.mark.parametrize("format_name", FORMATS)
def test_s3_to_s3_gives_the_bytes_of_a_local_export(builds, tmp_path, s3, s3_server, format_name):
    s3_server.fs.put(f"{builds('sharded')}/", f"{s3}/build", recursive=True)
    export(f"{s3}/build", format_name, f"{s3}/to")
    export(str(builds("sharded")), format_name, str(tmp_path))
    local = {name: data.replace(bytes(tmp_path), b".") for name, data in contents(tmp_path).items()}
    assert len(local) >= 3
    assert contents(f"{s3}/to") == local


def test_any_fsspec_url(builds, tmp_path):
    url = f"memory://{tmp_path.name}"
    for to in (url, str(tmp_path)):
        export(str(builds("plain")), "megatron", to, per_stage=True)
    assert "02-anneal/train.idx" in contents(url)
    assert contents(url) == contents(tmp_path)


@pytest.mark.parametrize("per_stage", [False, True])
@pytest.mark.parametrize("format_name", FORMATS)
def test_nothing_is_replaced(builds, tmp_path, format_name, per_stage):
    (tmp_path / "notes.txt").write_text("mine")
    export(str(builds("plain")), format_name, str(tmp_path), per_stage=per_stage)
    before = contents(tmp_path)
    assert before["notes.txt"] == b"mine"
    with pytest.raises(TokenmillError, match="already holds"):
        export(str(builds("wide")), format_name, str(tmp_path), per_stage=per_stage)
    assert contents(tmp_path) == before


def test_a_build_s_folder_is_refused(builds, tmp_path):
    built = builds("sharded").copy(tmp_path)
    with pytest.raises(TokenmillError, match="holds a build"):
        export(str(built), "megatron", str(built))
    assert contents(built.path) == contents(builds("sharded").path)


@pytest.mark.parametrize("damaged", ["train-00003.bin", "test-00000.bin", "train.offsets.bin"])
@pytest.mark.parametrize("format_name", FORMATS)
def test_a_damaged_build_exports_nothing(builds, tmp_path, monkeypatch, format_name, damaged):
    monkeypatch.setattr(files, "READ_BYTES", 100)
    built = builds("sharded").copy(tmp_path)
    built.flip(damaged)
    with pytest.raises(TokenmillError, match=f"{damaged} is damaged"):
        export(str(built), format_name, str(tmp_path / "new/to"), per_stage=True)
    assert not (tmp_path / "new").exists()


def test_a_damaged_packed_build_leaves_nothing_on_s3(builds, tmp_path, s3):
    built = builds("packed").copy(tmp_path)
    built.flip("test-00000.bin")
    with pytest.raises(TokenmillError, match="is damaged"):
        export(str(built), "tokenstore", s3)
    assert contents(s3) == {}


def test_an_interruption_while_naming_the_files_takes_them_back(builds, tmp_path, monkeypatch):
    move, seen = Location.move_to, []

    def interrupted(self, target):
        move(self, target)
        seen.append(sorted(path.name for path in tmp_path.iterdir()))
        if len(seen) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(Location, "move_to", interrupted)
    with pytest.raises(KeyboardInterrupt):
        export(str(builds("plain")), "megatron", str(tmp_path))
    assert all(names[0].startswith("incomplete-export-") for names in seen)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("format_name", ["megatron", "llmc", "nanotron", "olmo"])
def test_formats_that_cannot_mark_padding_refuse_packed_rows(builds, tmp_path, format_name):
    with pytest.raises(TokenmillError, match="Set packing: concatenate"):
        export(str(builds("packed")), format_name, str(tmp_path))
    assert not list(tmp_path.iterdir())


def test_an_empty_split_has_no_files(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["one"])
    built = build(tmp_path, sources={"a": {"path": path}}, validation="0.001%")
    result = export(str(built), "megatron", str(tmp_path / "to"))
    assert list(result.files) == ["train.bin", "train.idx"]
    assert result.notes == ["val has no documents, so it has no files."]


def test_mistakes(builds, tmp_path, s3_server):
    (tmp_path / "file").write_text("mine")
    for format_name, to, said in [
        ("megatorn", str(tmp_path), 'Did you mean "megatron"'),
        ("olmo", str(tmp_path / "file"), "cannot write to"),
        *[("olmo", "s3://no-such-bucket/to", "cannot write to")] * (not s3_server.durable),  # SeaweedFS makes it
        ("olmo", "http://127.0.0.1/to", "read-only"),
        ("olmo", "nosuch://to", "cannot open"),
    ]:
        with pytest.raises(TokenmillError, match=said):
            export(str(builds("plain")), format_name, to)
    assert contents(tmp_path) == {"file": b"mine"}
