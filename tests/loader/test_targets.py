"""What is said of each token: whether it is trained, and its source."""

import random

import numpy as np
import pytest

from tests.loader.builds import counting, write_build, write_documents, write_mixed
from tokenmill import TokenmillError
from tokenmill.format import arrays
from tokenmill.format.files import BuildFiles, find_manifest
from tokenmill.format.splits import DocumentSources
from tokenmill.loader import Loader, TokenStore
from tokenmill.loader.order import ORDERS


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_each_target_is_trained_or_not_and_each_token_has_its_source(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(arrays, "PAGE_ENTRIES", 7)
    chance = random.Random(seed)
    seq_len, facts, blend, masked = chance.randint(1, 20), {}, {}, {}
    for first in chance.sample([1, 3000, 6000], chance.randint(1, 3)):
        folder, hidden = tmp_path / str(first), chance.choice([[], [0, 59], range(5, 31), chance.sample(range(60), 20)])
        layout = {"packed": chance.random() < 0.4, "masked": chance.random() < 0.7}
        layout |= {"dtype": chance.choice(["uint16", "uint32"]), "shard_tokens": chance.choice([None, 9 * seq_len])}
        for id, (document, source, trained) in write_mixed(folder, chance, seq_len, first=first, **layout).items():
            facts[id] = source, trained and document not in hidden
        blend[folder], masked[folder] = round(chance.random() + 0.1, 2), hidden
    if len(blend) == 1:
        blend, masked = folder, hidden
    options = {"batch_size": chance.randint(1, 7), "seq_len": seq_len, "order": ORDERS[seed % 5], "drop_last": False}
    options |= {"in_memory": seed % 3 == 0, "boundaries": seed % 4 == 0}
    loader = Loader(blend, sources=True, mask_documents=masked, **options)
    for step, (x, y, info) in zip(range(25), loader, strict=False):
        expected, builds = np.full_like(y, -100), loader.window_builds(step)
        for row, start in enumerate(loader.window_starts(step)):
            build = BuildFiles(*find_manifest(builds[row]), tokens_only=True)
            tokens, width = build.tokens("train"), seq_len + (not build.manifest["packing"])
            ids = tokens.read(start, min(start + width, len(tokens))).tolist()
            assert x[row, : len(ids)].tolist() == ids[:seq_len]
            expected[row, : len(ids) - 1] = [id if id and facts[id][1] else -100 for id in ids[1:]]
        np.testing.assert_array_equal(y, expected, strict=True)
        assert info["source"].shape == x.shape and info["source"].dtype == np.int64
        assert np.array(loader.sources)[info["source"]][x > 0].tolist() == [facts[id][0] for id in x[x > 0]]
        assert len(info) == 1 + 3 * options["boundaries"]


def test_info_gains_the_source_only_when_asked(tmp_path):
    write_mixed(tmp_path, random.Random(0), 8)
    assert len(Loader(tmp_path, batch_size=2, seq_len=8).get_batch()) == 2
    assert "source" not in Loader(tmp_path, batch_size=2, seq_len=8, boundaries=True).get_batch()[2]


def test_a_source_shorter_than_a_window_keeps_its_mask_and_its_name(tmp_path):
    val = {"tokens": counting(15), "spans": {"web": 10, "qa": 15}, "offsets": [0, 10, 13, 15]}
    val |= {"mask": counting(15) != 11, "sources": ["web", "qa", "qa"]}
    write_build(tmp_path, counting(50), sources=["web"], val=val)
    options = {"batch_size": 2, "seq_len": 9, "drop_last": False, "sources": True, "mask_documents": [2]}
    [(_, y, info)] = loader = Loader(tmp_path, "val", source="qa", **options)
    assert y.tolist() == [[-100, 12] + [-100] * 7, [-100] * 9]
    assert loader.sources == ["web", "qa"] and info["source"][0].tolist() == [1] * 9


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_the_store_gives_each_documents_mask(tmp_path, packed, masked):
    facts = write_mixed(tmp_path, random.Random(0), 11, packed=packed, masked=masked)
    with TokenStore(tmp_path) as store:
        for index in range(-60, 60):
            assert store.mask(index).tolist() == [bit for document, _, bit in facts.values() if document == index % 60]
        assert store.mask(0).dtype == bool and not store.mask(0).flags.writeable
        with pytest.raises(IndexError):
            store.mask(60)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask_documents": [3]}, "holds 3, and .* has 3 documents"),
        ({"mask_documents": range(10**30)}, "has 3 documents"),
        ({"mask_documents": [-1]}, "counted from 0"),
        ({"mask_documents": 1}, "a list or a range"),
        ({"mask_documents": [1.0]}, "neither an integer nor a range"),
        ({"mask_documents": np.array([True, False, True])}, "neither an integer nor a range"),
        ({"mask_documents": {"elsewhere": [1]}}, "does not read elsewhere"),
    ],
)
def test_documents_that_are_not_there_are_refused(tmp_path, options, message):
    write_documents(tmp_path, [[1, 0], [2, 0], [3, 0]])
    with pytest.raises(TokenmillError, match=message):
        Loader(tmp_path, batch_size=1, seq_len=2, **options)


@pytest.mark.parametrize("option", [{"sources": True}, {"mask_documents": [0]}])
def test_raw_tokens_have_no_documents(option):
    with pytest.raises(TokenmillError, match="needs a tokenmill build"):
        Loader(counting(9), batch_size=1, seq_len=2, **option)


def column_of(folder, sources, **parquet):
    write_build(folder, counting(len(sources)), offsets=counting(len(sources) + 1), sources=sources, parquet=parquet)
    names = sorted(set(sources))
    return DocumentSources(BuildFiles(*find_manifest(folder), tokens_only=True), "train", names), np.array(names)


@pytest.mark.parametrize("count", [1, 2, 5, 300])
@pytest.mark.parametrize("pattern", ["scattered", "runs", "periodic"])
def test_the_source_column_is_read_as_pyarrow_wrote_it(tmp_path, count, pattern):
    chance = np.random.default_rng(count)
    numbers = {
        "scattered": chance.integers(count, size=30_000),
        "runs": np.repeat(chance.integers(count, size=2000), chance.integers(1, 30, size=2000)),
        "periodic": np.tile(chance.integers(count, size=24), 1200),
    }[pattern]
    sources = [f"söurce-{number}" for number in numbers]
    documents = chance.permutation(len(sources))
    for version, group in (("1.0", 25_000), ("2.0", 25_000), ("2.0", 1500)):
        column, names = column_of(tmp_path, sources, data_page_version=version, row_group_size=group)
        assert np.array_equal(names[column.of(documents)], np.array(sources)[documents])
