"""The loader on what the builder writes. Expected ids come from `tokenizers` itself."""

import json
import random
from collections import Counter
from itertools import accumulate, islice, pairwise

import numpy as np
import pytest

import tokenmill
from tests.support.project import library
from tokenmill.errors import TokenmillError
from tokenmill.loader import Loader, TokenStore

EOS = 50256
WORDS = {"web": ["river", "stone", "über", "cloud"], "code": ["def", "x", "+=", "return"], "math": ["7", "π"]}


@pytest.fixture(scope="module")
def texts():
    choose = random.Random(0)
    return {
        name: [f"{name} {i} " + " ".join(choose.choices(words, k=choose.randint(1, 60))) for i in range(200)]
        for name, words in WORDS.items()
    }


@pytest.fixture(scope="module")
def ids_of(texts, gpt2):
    tokenizer = library(gpt2)
    return {text: [*tokenizer.encode(text).ids, EOS] for source in texts.values() for text in source}


@pytest.fixture(scope="module")
def make(tmp_path_factory, texts, gpt2):
    folder = tmp_path_factory.mktemp("real")
    for name, source in texts.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in source))

    def build(output, sources=("web", "code"), **settings):
        recipe = {
            "tokenizer": {"path": gpt2, "eos": "<|endoftext|>"},
            "output": str(output),
            "cache": str(folder / "cache"),
            "stages": "in_order",
            "sources": {name: {"path": str(folder / f"{name}.jsonl")} for name in sources},
        }
        tokenmill.build(recipe | settings, direct=True)
        return output

    return build


@pytest.mark.slow
def test_batches_and_segments_of_a_sharded_build_on_s3(make, s3, texts, ids_of):
    make(s3, shuffle=False, validation=0, shard_tokens=5000)
    documents = [ids_of[text] for text in texts["web"] + texts["code"]]
    tokens = np.concatenate(documents)
    loader = Loader(s3, batch_size=4, seq_len=50, boundaries=True)
    begins = {0, *accumulate(map(len, documents))}
    assert len(loader) == (len(tokens) - 1) // 200
    for step, (x, y, info) in enumerate(loader):
        places = loader.window_starts(step)[:, None] + np.arange(50)
        assert np.array_equal(x, tokens[places]) and np.array_equal(y, tokens[places + 1])
        assert np.array_equal((info["position_ids"] == 0)[:, 1:], np.isin(places, list(begins))[:, 1:])
    with TokenStore(s3) as store:
        assert store[-1].tolist() == documents[-1] and store.decode(store[0]) == texts["web"][0]


def test_a_best_fit_build_serves_every_token_once(make, tmp_path, texts, ids_of):
    make(tmp_path / "out", validation=0, packing={"best_fit": 48}, shard_tokens=4800)
    documents = [ids_of[text] for text in texts["web"] + texts["code"]]
    assert sorted(ids.tolist() for ids in TokenStore(tmp_path / "out")) == sorted(documents)
    served, segments = Counter(), set()
    for x, y, info in Loader(tmp_path / "out", batch_size=7, seq_len=48, boundaries=True, drop_last=False):
        assert (y[:, -1] == -100).all()
        served.update([*x[x[:, 0] != EOS, 0].tolist(), *y[y != -100].tolist()])
        segments |= {tuple(x.ravel()[start:end]) for start, end in pairwise(info["cu_seqlens"])}
    expected = Counter(id for document in documents for id in document)
    assert served[EOS] <= expected.pop(EOS)  # a row can start with the EOS of a cut document
    assert {id: count for id, count in served.items() if id != EOS} == expected
    assert {tuple(ids) for ids in documents if len(ids) <= 48} <= segments


@pytest.mark.parametrize("packing", [None, {"best_fit": 32}])
def test_a_run_branches_into_a_build_with_another_anneal(make, tmp_path, packing):
    def staged(name, main, anneal):
        stages = [{"name": "main", "mix": main}, {"name": "anneal", "mix": anneal}]
        sources = list(main | anneal)
        return make(tmp_path / name, sources, stages=stages, validation="10%", packing=packing)

    shape, main = {"batch_size": 2, "seq_len": 32}, {"web": 3000, "code": 1000}
    old = Loader(staged("old", main, {"code": 1000}), **shape)
    before = [x for x, _ in islice(old, old.stage_steps["anneal"])]
    new = Loader(staged("new", main, {"web": 500, "math": 2000}), **shape)
    unbroken = [x for x, _ in new]
    new.load_state_dict(old.state_dict(), allow_new_build=True)
    assert np.array_equal(before[:-1], unbroken[: len(before) - 1])
    assert np.array_equal([x for x, _ in new], unbroken[len(before) :])
    other = Loader(staged("other", {"web": 3000, "code": 1500}, {"code": 1000}), **shape)
    with pytest.raises(TokenmillError, match='stage "main" differs'):
        other.load_state_dict(old.state_dict(), allow_new_build=True)


def test_validation_of_one_source_holds_only_its_texts(make, tmp_path, texts):
    make(tmp_path / "{id}", validation="10%")
    options = {"batch_size": 64, "seq_len": 16, "order": "sequential", "drop_last": False}
    [(x, y)] = Loader(tmp_path, "val", source="code", **options)
    *whole, _ = TokenStore(tmp_path, "val").decode([x[0, 0], *y[y != -100]]).split("<|endoftext|>")
    assert len(whole) > 5 and set(whole) <= set(texts["code"])
