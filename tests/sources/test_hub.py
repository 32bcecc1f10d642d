"""The real `datasets` client, against a loopback stand-in with the shapes of the real datasets."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from tests.support.hub import card, parquet
from tests.support.project import Built, jsonl, library_encoder, sentences

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def build(project, hub, tmp_path):
    def run(recipe, *flags, ok=True, **environment):
        environment = hub.environment(tmp_path) | environment
        done = project.command("build", recipe, "--direct", "--json", *flags, environment=environment, ok=ok)
        return (Built(json.loads(done.stdout)["output"]), json.loads(done.stdout), done.stderr) if ok else done.stderr

    return run


@pytest.fixture
def example(project, tmp_path):
    """A copy of an example recipe, with GPT-2's tokenizer in the Hub client's cache as after a first download."""
    for name in ("tokenizer.json", "tokenizer_config.json"):
        cached = Path(hf_hub_download("openai-community/gpt2", name))
        repo = tmp_path / "hf-hub" / cached.parents[2].name
        (repo / "snapshots" / cached.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(cached, repo / "snapshots" / cached.parent.name)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(cached.parent.name)
    return lambda name: project.write(name, (EXAMPLES / name).read_text())


def data_requests(hub):
    return [path for method, path, _ in hub.requests if method == "GET" and path.endswith(".parquet")]


@pytest.mark.slow
def test_the_tinystories_example(hub, build, example, gpt2):
    stories = [*sentences(1700), *sentences(300), "", "", "long " * 2000]
    files = {f"data/train-0000{n}-of-00004.parquet": parquet({"text": stories[n::4]}) for n in range(4)}
    files["data/validation-00000-of-00001.parquet"] = parquet({"text": ["not asked for"]})
    files["TinyStories-train.txt"] = "\n<|endoftext|>\n".join(stories).encode()
    files["README.md"] = card(default={"train": "data/train-*", "validation": "data/validation-*"})
    commit = hub.push("roneneldan/TinyStories", files)

    built, _, _ = build(example("tinystories.yaml"))
    splits = {split: [tuple(each[:-1]) for each in built.documents(split)] for split in ("train", "val", "test")}
    assert sorted(sum(splits.values(), [])) == sorted(map(tuple, library_encoder(gpt2)(stories[:2000])))
    assert [len(splits[split]) for split in splits] == pytest.approx([1600, 200, 200], abs=50)
    assert not set(splits["train"]) & set(splits["val"] + splits["test"])
    source = built.sources["stories"]
    assert (source["dropped"], source["revision"]) == ({"empty": 2, "too_long": 1}, commit)
    assert source["duplicate_rate"] == pytest.approx(0.15, abs=0.02)


@pytest.mark.slow
def test_the_curriculum_example(hub, build, example, gpt2):
    def table(name, count, **others):
        columns = {key: [value] * count for key, value in others.items()}
        texts[name] = sentences(count, len(texts), (60, 90), f"{name} ")
        return parquet(columns | {"content" if name == "code" else "text": texts[name]}, row_group_size=1000)

    texts = {}
    web = table("web", 1500, id="x")
    hub.push("epfml/FineWeb-HQ", {f"data/CC-MAIN-{n // 50}/{n:05}.parquet": web for n in range(200)})
    hub.push("bigcode/python-stack-v1-functions-filtered", {"data/train-0.parquet": table("code", 600, sha1="x")})
    for repo, configs, others in [
        ("HuggingFaceTB/finemath", ["finemath-3plus", "finemath-4plus"], {"url": "http://example.com"}),
        ("HuggingFaceTB/cosmopedia", ["stanford", "stories", "wikihow"], {"prompt": "write"}),
        ("wikimedia/wikipedia", ["20231101.de", "20231101.en"], {"id": "1", "title": "A"}),
    ]:
        files = {f"{name}/train-0.parquet": table(name, 600 if "cosmo" in repo else 1500, **others) for name in configs}
        hub.push(repo, files | {"README.md": card(**{name: {"train": f"{name}/train-*"} for name in configs})})

    built, printed, _ = build(example("curriculum.yaml"), "--smoke")
    assert printed["output"].endswith("out/curriculum-smoke")
    wanted = [["web"], ["code"], ["finemath-4plus"], ["stanford", "wikihow"], ["20231101.en"]]
    documents = built.documents()
    for stage, names in zip(built.manifest["splits"]["train"]["spans"], wanted, strict=True):
        own = {tuple(each[:-1]) for each in documents[stage["first_document"] :][: stage["documents"]]}
        expected = [set(map(tuple, library_encoder(gpt2)(texts[name]))) for name in names]
        assert own <= set().union(*expected)
        assert all(own & each for each in expected)
        assert 200_000 <= stage["end"] - stage["start"] < 201_000
    assert 1 < built.sources["code"]["epochs"] < 2
    assert all(span["documents"] for span in built.manifest["splits"]["val"]["spans"])
    assert len({path for path in data_requests(hub) if "FineWeb" in path}) <= 2


def test_mistakes_about_hub_datasets_come_together(project, hub, build):
    files = {f"{name}/train.parquet": parquet({"url": ["u"], "body": ["b"]}) for name in ("small", "large")}
    hub.push("some/math", files | {"README.md": card(**{n: {"train": f"{n}/*"} for n in ("small", "large")})})
    sources = {
        "a": {"hub": "some/math"},
        "b": {"hub": "some/math", "config": "smal"},
        "c": {"hub": "some/math", "config": "small", "split": "dev"},
        "d": {"hub": "some/math", "config": "small"},
        "e": {"hub": "some/mathh"},
    }
    message = build(project.recipe(sources), ok=False)
    for expected in ("one of: small, large", 'Did you mean "small"', 'no split "dev"', "Set text: body", "HTTP 404"):
        assert expected in message


@pytest.mark.slow
def test_faults_in_mid_file_are_waited_out_and_a_revision_pins_the_bytes(project, hub, build):
    texts, hub.token = sentences(30_000), "hf_madeUpToken"
    files = {"data/train.parquet": parquet({"text": texts}, row_group_size=500), "data/test.jsonl": jsonl(["x"])}
    commit = hub.push("some/web", {"data/train.parquet": files["data/train.parquet"]})
    recipe = project.recipe({"a": {"hub": "some/web"}})
    assert "HF_TOKEN" in build(recipe, ok=False)

    faults = [429, "drop", 503]
    hub.fault = lambda path, start, end: faults.pop() if start < 100 and faults and "parquet" in path else None
    built, _, log = build(recipe, HF_TOKEN=hub.token)
    assert built.texts() == texts
    assert "HTTP 429. Retry 3 in 1 s" in log
    assert len(data_requests(hub)) <= 3 + 2  # the faults, the footer, and one for all 60 row groups
    assert hub.token not in log + json.dumps(built.manifest)

    hub.push(
        "some/web",
        {"data/train.parquet": files["data/train.parquet"], "data/train-2.parquet": parquet({"text": ["new"]})},
    )
    again, printed, _ = build(
        built.folder / "manifest.json", "--output", "again", "--cache", "cold", HF_TOKEN=hub.token
    )
    assert (again.id, again.sources["a"]["revision"]) == (built.id, commit)
    moved_on, printed, _ = build(recipe, HF_TOKEN=hub.token)
    assert printed["units"] == {"tokenized": 1, "cached": 1}
    assert sorted(moved_on.texts()) == sorted([*texts, "new"])


@pytest.mark.slow
def test_what_only_datasets_can_read_is_streamed_with_its_own_validation_split(project, hub, build):
    hub.push("some/lines", {"train.txt": b"one\ntwo\nheld\n", "validation.txt": b"held\nalso held\n"})
    source = {"hub": "some/lines", "validation_split": "validation", "separator": "\n"}
    built, _, _ = build(project.recipe({"a": source}, validation=None))
    assert (built.texts(), built.texts("val")) == (["one", "two"], ["held", "also held"])
