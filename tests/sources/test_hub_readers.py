"""Hub files are read as local ones are. The real `datasets` client lists them, from a loopback stand-in."""

import io
import re
import zipfile

import pytest
import yaml

from tests.support.hub import parquet
from tests.support.project import jsonl, sentences
from tokenmill.plan.make import make_plan
from tokenmill.plan.plan import TrialOptions
from tokenmill.plan.warnings import plan_warnings

REPO = "some/data"


@pytest.fixture(autouse=True)
def local_hub(hub, tmp_path, monkeypatch):
    hub.serve_this_process(tmp_path, monkeypatch)


@pytest.fixture
def read(project):
    return lambda **keys: project.build({"a": {"hub": REPO, **keys}})


@pytest.fixture
def surprises(project):
    def codes(**keys):
        plan = make_plan(project.recipe({"a": {"hub": REPO, **keys}}), TrialOptions())
        return {each.code: each.text for each in plan_warnings(plan)}

    return codes


def front(**keys):
    return f"---\n{yaml.safe_dump(keys)}---\n".encode()


def settings(pattern, **keys):
    return {"README.md": front(configs=[{"config_name": "default", "data_files": pattern, **keys}])}


def zipped(members):
    with zipfile.ZipFile(sink := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return sink.getvalue()


@pytest.mark.parametrize(
    "files",
    [{"train.jsonl": jsonl(["hub"])}, {"a.txt": b"hub"}, {"a.txt": b"hub"} | settings("a.txt", keep_linebreaks=True)],
    ids=["files", "our stream", "the stream of datasets"],
)
def test_a_folder_of_the_datasets_name_is_not_read(project, hub, read, monkeypatch, files):
    hub.push(REPO, files)
    project.write(f"{REPO}/train.jsonl", ["local"])
    monkeypatch.chdir(project.folder)
    built = read()
    assert built.texts() == ["hub"]
    assert (built.sources["a"]["inputs"][0]["format"] == "jsonl") == ("train.jsonl" in files)


def test_the_files_that_a_mixed_split_leaves_out_are_named(project, hub, read, surprises):
    files = {"train-0.jsonl": jsonl(["a"]), "train-1.jsonl": jsonl(["b"]), "train-2.parquet": parquet({"text": ["c"]})}
    hub.push(REPO, files | {"test.jsonl": jsonl(["held"]), "train.py": b"pass"})
    assert read(accept="hub-formats").sources["a"]["left_out"] == [f"{REPO}/train-2.parquet"]
    advised = re.search(r"path: (\S+)\.", surprises()["hub-formats"])[1]
    assert project.read(advised).texts() == ["c"]
    hub.push(REPO, files | settings("train-*") | {"train.csv": b"text\nnot in the card"})
    assert (read().texts(), surprises()) == (["a", "b", "c"], {})


def test_text_is_a_document_a_line_unless_a_separator_is_set(hub, read, surprises):
    hub.push(REPO, {"train-0.txt": b"one\r\ntwo\n\nthree", "train-1.txt": b"four\n"})
    built = read()
    assert (built.texts(), built.sources["a"]["dropped"]) == (["one", "two", "three", "four"], {"empty": 1})
    assert [origin["row"] for origin in built.origins()] == [0, 1, 3, 4]
    assert (list(surprises()), surprises(separator="\n")) == (["hub-lines"], {})
    assert read(where="text != two").texts() == ["one", "three", "four"]
    assert read(separator="\n\n").texts() == ["one\ntwo", "three", "four\n"]


@pytest.mark.parametrize("by_card", [False, True])
def test_an_encoding(hub, read, by_card):
    hub.push(REPO, {"train.txt": "né\nça".encode("cp1252")} | (settings("*.txt", encoding="cp1252") if by_card else {}))
    assert read(**{} if by_card else {"encoding": "cp1252"}).texts() == ["né", "ça"]


CELLS = ["None", "NA", "null", "007"]


@pytest.mark.parametrize(
    ("name", "head", "delimiter", "card"),
    [
        ("train.tsv", "id\ttext\n", "\t", {}),
        ("train.csv", "id:text\n", ":", {"sep": ":"}),
        ("train.csv", "", ";", {"delimiter": ";", "column_names": ["id", "text"]}),
        ("train.csv", "a title\nid,text\n", ",", {"skiprows": 1}),  # only `datasets` follows this one
    ],
)
@pytest.mark.parametrize("cells", [CELLS, ["007", "1.50"]])
def test_cells_stay_as_typed(hub, read, name, head, delimiter, card, cells):
    data = head + "".join(f"{number}{delimiter}{cell}\n" for number, cell in enumerate(cells))
    hub.push(REPO, {name: data.encode()} | (settings(name, **card) if card else {}))
    assert read().texts() == cells


def test_a_cards_quoting_and_field(hub, read):
    hub.push(REPO, {"a.tsv": b'text\n"a\nb"\n'} | settings("a.tsv", quoting=3))
    assert read().texts() == ['"a', 'b"']
    hub.push(REPO, {"a.json": b'{"rows": [{"text": "a"}]}'} | settings("a.json", field="rows"))
    assert read().texts() == ["a"]


def test_a_bad_row_in_a_zip(project, hub, read):
    hub.push(REPO, {"train.zip": zipped({"b.jsonl": b'{"text": \n' + jsonl(["two"]), "a.jsonl": jsonl(["one"])})})
    assert "train.zip" in project.error(read)
    built = read(on_bad_row="skip")
    assert (built.texts(), built.sources["a"]["dropped"]) == (["one", "two"], {"bad_row": 1})


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("train.parquet", parquet({"text": list("abcd"), "label": [0, 1, 2, -1]})),
        ("train.jsonl", jsonl([{"text": t, "label": n} for t, n in zip("abc", ["neg", "pos", "odd"], strict=True)])),
        ("train.tsv", b"text\tlabel\na\t0\nb\t1\nc\t2\n"),
    ],
    ids=["parquet", "names", "tsv"],
)
def test_where_takes_a_cards_class_names(project, hub, read, name, data):
    label = {"name": "label", "dtype": {"class_label": {"names": ["neg", "pos", "odd"]}}}
    hub.push(
        REPO, {name: data, "README.md": front(dataset_info={"features": [{"name": "text", "dtype": "string"}, label]})}
    )
    assert read(where="label != neg").texts() == ["b", "c"]
    assert read(where=["label in [neg, pos]", "label > 0"]).texts() == ["b"]
    assert 'Did you mean "neg"' in project.error(read, where="label != nega")


@pytest.mark.parametrize("name", ["data.py", "other.py"])
def test_a_script_is_not_run(project, hub, read, name):
    hub.push(REPO, {name: b"raise SystemExit"})
    message = project.error(read)
    assert "scripts are not run" in message and "credentials" not in message


@pytest.mark.parametrize(("name", "data"), [("train.jsonl", jsonl(["a"])), ("train.txt", b"a")])
def test_offline_a_pinned_commit_is_up_to_date(project, hub, read, monkeypatch, name, data):
    commit = hub.push(REPO, {name: data})
    read(revision=commit)
    hub.requests.clear()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert read(revision=commit).up_to_date
    assert read(revision=commit, min_length=1).texts() == ["a"]
    assert "set revision to the commit" in project.error(read)
    assert not hub.requests


def streams():
    texts = sentences(90)
    thirds = texts[:30], texts[30:60], texts[60:]
    yield {f"train-{n}.txt": "\n".join(part).encode() for n, part in enumerate(thirds)}
    yield {f"train-{n}.tsv": "\n".join(["text", *part]).encode() for n, part in enumerate(thirds)}
    yield {"train.zip": zipped(dict(zip(["a/x.jsonl", "c.jsonl", "b.jsonl"], map(jsonl, thirds), strict=True)))}


@pytest.mark.parametrize("files", list(streams()))
def test_a_stream_gives_the_rows_of_all_its_files(project, hub, files):
    hub.push(REPO, files)
    assert sorted(project.build({"a": {"hub": REPO}}).texts()) == sorted(sentences(90))


@pytest.mark.slow
def test_a_split_of_many_text_files_is_sampled_file_by_file(project, hub, small_units):
    files = {f"train/{number:02}.txt": sentences(100, number, prefix=f"{number}:") for number in range(64)}
    hub.push(REPO, {name: "\n".join(lines).encode() for name, lines in files.items()})
    source = {"hub": REPO, "separator": "\n"}
    sample = project.build({"a": source | {"tokens": "20k"}}, shuffle=True)
    assert len({origin["file"] for origin in sample.origins()}) > 50
    assert sample.sources["a"]["rows_read"] < 3200
    assert project.build({"a": source}).texts() == [line for lines in files.values() for line in lines]
