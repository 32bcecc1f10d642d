"""Masks, from the encoder to the files, through everything that reorders, repeats or cuts documents."""

import json
import random

import numpy as np
import pytest

import tokenmill
from tests.support.chats import TOKENIZER, words, write_sources
from tests.support.project import BYTE_EOS
from tokenmill.audit.verify import verify

STAGES = [{"mix": {"text": "10k"}}, {"mix": {"text": "all", "chat": "100k", "qa": "all"}}]


def check_masks(built, split):
    tokens, record = built.tokens(split), built.manifest["splits"][split]
    bits = np.fromfile(built.folder / f"{split}.mask.bin", np.uint8)
    mask = np.unpackbits(bits, count=len(tokens), bitorder="little").astype(bool)
    is_text = tokens != BYTE_EOS
    assert np.array_equal(mask[is_text], np.isin(tokens[is_text], list(b"abcdefghijklmnopqrstuvwxyz-.")))
    assert mask[~is_text].sum() == sum(origin["source"] != "chat" for origin in built.origins(split))
    assert mask.sum() == record["trained"] == sum(each["trained"][split] for each in built.sources.values())


@pytest.mark.parametrize("seed", range(6))
def test_every_token_keeps_its_mask(project, small_units, seed):
    chance, sources = random.Random(seed), write_sources(project)
    keys = {
        "packing": {"best_fit": chance.choice([61, 256])} if seed % 2 else None,
        "shard_tokens": chance.choice([None, 10_007]),
        "dedup": chance.choice([None, "exact"]),
        "decontaminate": {"path": project.write("eval.jsonl", words(400, 2)[::40]), "ngram": 4} if seed % 3 else None,
        "dtype": chance.choice(["auto", "uint32"]),
    }
    sources["chat"]["order_by"] = chance.choice([None, "length"])
    built = project.build(sources, tokenizer=TOKENIZER, stages=STAGES, shuffle=True, validation="5%", **keys)
    for split in ("train", "val"):
        check_masks(built, split)
    chat = built.sources["chat"]
    assert built.manifest["format_version"] == 2 and chat["epochs"] > 1
    assert ("duplicate" in chat["dropped"], "contaminated" in chat["dropped"]) == (bool(keys["dedup"]), seed % 3 > 0)
    verify(str(built.folder))


def test_a_lost_or_damaged_mask_is_made_again_and_the_build_holds_its_template(project):
    sources = write_sources(project)
    built = project.build(sources, tokenizer=TOKENIZER, stages=STAGES)
    *_, lost, damaged = sorted(project.folder.glob("cache/parts/*/*.sidecar"), key=lambda path: path.stat().st_size)
    lost.unlink()
    damaged.write_bytes(bytes(damaged.stat().st_size))
    (project.folder / "plain.jinja").unlink()
    again = tokenmill.build(built.folder / "manifest.json", output=project.folder / "again", direct=True)
    assert (again["id"], again["files"]["train.mask.bin"]) == (built.id, built.manifest["files"]["train.mask.bin"])


def test_the_mask_is_part_of_the_id_and_a_carried_one_makes_format_2(project):
    sources = write_sources(project)
    keys = {"tokenizer": TOKENIZER, "stages": STAGES, "validation": "5%"}
    built = project.build(sources, **keys)
    last = project.build(sources | {"chat": sources["chat"] | {"train_on": "last"}}, output="last", **keys)
    assert last.data() == built.data() and last.id != built.id

    carried = project.build({"text": sources["text"]}, output="text", splits_from="out")
    assert (carried.folder / "val.mask.bin").read_bytes() == (built.folder / "val.mask.bin").read_bytes()
    assert carried.manifest["format_version"] == 2 and not (carried.folder / "train.mask.bin").exists()

    plain = project.build({"text": sources["text"]})
    assert plain.manifest["format_version"] == 1 and "mask" not in json.dumps(plain.manifest["files"])
    assert not [*plain.folder.glob("*mask*"), *plain.folder.glob("*.jinja")]
