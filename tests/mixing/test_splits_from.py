import pytest

import tokenmill
from tests.support.project import sentences
from tokenmill.audit.verify import verify

TEXTS = sentences(400, words=(60, 80))


def held_files(built):
    return {path.name: path.read_bytes() for path in built.folder.iterdir() if path.name.startswith(("val", "test"))}


@pytest.fixture
def base(project):
    project.write("d/a.jsonl", TEXTS)
    return project.build({"web": "d"}, shuffle=True, validation="10k", test="3%", shard_tokens="4k", output="base")


@pytest.mark.parametrize("keys", [{}, {"seed": 3, "dedup": "exact"}, {"shuffle": False, "shard_tokens": "50k"}])
def test_val_and_test_keep_their_bytes_and_stay_out_of_training(project, base, keys):
    held = base.texts("val") + base.texts("test")
    project.write("d/0.jsonl", added := sentences(100, 1, prefix="new"))
    sources = {"renamed": "d", "copies": project.write("copies.jsonl", [*held, "fresh"])}
    built = project.build(sources, **{"splits_from": "base", "validation": None, "shuffle": True} | keys)
    assert held_files(built) == held_files(base)
    assert sorted(built.texts()) == sorted({*TEXTS, *added, "fresh"} - set(held))
    assert [each["dropped"] for each in built.sources.values()] == [{"held_out": len(held)}] * 2
    verify(str(built.folder))
    (origin,) = tokenmill.trace(built.folder, split="val", token=0)
    assert (origin.source, TEXTS[origin.row]) == ("web", held[0])

    further = project.build({"web": "d"}, splits_from="out", validation=None, output="further")
    assert held_files(further) == held_files(base)
    assert tokenmill.build(further.folder / "manifest.json", direct=True)["id"] == further.id


def test_a_budget_is_met_without_them_and_a_near_copy_stays_out(project, base):
    near = [text + " more" for text in base.texts("val")]
    sources = {"near": project.write("near.jsonl", [*near, "fresh"]), "web": {"path": "d", "tokens": "100k"}}
    built = project.build(sources, splits_from="base", validation=None, dedup="near", accept="mostly-dropped")
    assert built.sources["near"]["dropped"] == {"near_duplicate": len(near)}
    assert 100_000 <= built.sources["web"]["delivered"]["train"] < 101_000


def test_new_splits_there_make_it_stale_and_a_new_mix_there_does_not(project, base):
    keys = {"splits_from": "base", "validation": None}
    project.build({"web": "d"}, **keys)
    held = {"shuffle": True, "validation": "10k", "test": "3%", "shard_tokens": "4k", "output": "base"}
    project.build({"web": "d"}, stages=[{"mix": {"web": "9k"}}, {"mix": {"web": "all"}}], **held)
    assert project.build({"web": "d"}, **keys).up_to_date
    changed = project.build({"web": "d"}, seed=1, **held)
    assert held_files(project.build({"web": "d"}, **keys)) == held_files(changed)


def test_what_cannot_be_carried_is_refused(project, base):
    project.build({"web": "d"}, output="bare")
    for keys, expected in [
        ({"validation": "1%"}, "validation cannot stand with splits_from"),
        ({"packing": {"best_fit": 64}}, "Set packing: concatenate"),
        ({"dtype": "uint32"}, "Set dtype: uint16"),
        ({"output": "base"}, "would replace"),
        ({"splits_from": "bare"}, "has no val or test"),
    ]:
        assert expected in project.error(project.build, {"web": "d"}, **{"splits_from": "base"} | keys)
    with open(base.folder / "val-00001.bin", "r+b") as file:
        file.write(b"\xff")
    assert "val-00001.bin" in project.error(project.build, {"web": "d"}, splits_from="base")
    assert not (project.folder / "out/manifest.json").exists()
