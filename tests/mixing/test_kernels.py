from collections import Counter
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.mixing import order as order_module
from tokenmill.mixing.best_fit import pack_rows
from tokenmill.tables import hashing, records
from tokenmill.tables.hashing import HASH, DistinctCounter, permutation, repeats, scramble
from tokenmill.tables.records import DOCUMENT, PADDING, blocks, copies_of

lengths = st.lists(st.integers(1, 70), min_size=1, max_size=60)
few = st.integers(0, 5).map(lambda n: n << 61)
hashes = st.lists(st.tuples(few, few), max_size=30).map(lambda pairs: np.array(pairs, HASH))


def documents(sizes, part=0):
    table = np.zeros(len(sizes), DOCUMENT)
    table["part"], table["length"], table["start"] = part, sizes, np.cumsum(sizes) - sizes
    return table


def tokens(copies):
    """Tokens are consecutive integers, so that a lost or doubled one shows."""
    return [-1 if part == PADDING else start + n for part, start, length in copies.tolist() for n in range(length)]


def test_the_hash_is_splitmix64_so_orders_never_change():
    published_first_outputs = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert scramble(np.arange(1, 4, dtype=np.uint64), 0).tolist() == published_first_outputs


@given(st.integers(0, 300), st.integers(0, 2**64 - 1))
def test_a_permutation_holds_each_index_once(count, salt):
    assert sorted(permutation(count, salt).tolist()) == list(range(count))


@given(st.lists(lengths, min_size=1, max_size=3), st.integers(1, 90))
def test_blocks_are_exact_and_lose_nothing(tables, size):
    table = copies_of(documents(sum(tables, [])))
    cut = [tokens(block) for block in blocks(np.split(table, np.cumsum([len(t) for t in tables])), size)]
    assert sum(cut, []) == tokens(table)
    assert all(len(block) == size for block in cut[:-1])


@given(st.lists(lengths, min_size=1, max_size=4), st.integers(1, 500))
def test_interleaving_keeps_every_stretch_at_its_share_whatever_the_table_size(sources, table_tokens):
    def merged():
        stage_sources = [
            order_module.StageSource(iter(np.array_split(documents(sizes, n), 3)), sum(sizes), len(sizes))
            for n, sizes in enumerate(sources)
        ]
        return np.concatenate(list(order_module.interleave(stage_sources)))

    whole = merged()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(order_module, "TABLE_TOKENS", table_tokens)
        assert np.array_equal(merged(), whole)
    for number, sizes in enumerate(sources):
        own = whole["part"] == number
        assert np.array_equal(whole[own], documents(sizes, number))
        due = np.cumsum(whole["length"]) * sum(sizes) / whole["length"].sum()
        assert np.abs(np.cumsum(whole["length"] * own) - due).max() <= 35 * (len(sources) + 1)


@given(lengths, st.integers(2, 40))
def test_best_fit_places_every_token_once_and_cuts_no_short_document(sizes, row):
    table = documents(sizes)
    pieces, order, copies = pack_rows(table, row)
    stored = tokens(copies)
    assert len(stored) % row == 0
    assert sorted(token for token in stored if token >= 0) == list(range(sum(sizes)))
    in_order = [stored[at : at + length] for at, _, _, length in pieces[order].tolist()]
    assert sum(in_order, []) == list(range(sum(sizes)))
    for at, document, start, length in pieces.tolist():
        assert at // row == (at + length - 1) // row
        assert stored[at] == table["start"][document] + start
    counts = Counter(pieces["document"].tolist())
    assert all(counts[n] == 1 for n, size in enumerate(sizes) if size <= row)
    rows = np.array(stored).reshape(-1, row) >= 0
    assert (np.diff(rows.astype(int)) <= 0).all()  # padding only ends a row
    assert (rows.sum(axis=1) <= row // 2).sum() <= 1


@given(st.lists(hashes, max_size=8), st.integers(1, 40))
def test_the_hash_set_is_exact_in_memory_and_on_disk(batches, run):
    with pytest.MonkeyPatch.context() as patch, closing(records.Spill()) as disk:
        patch.setattr(hashing, "RUN_HASHES", run)
        patch.setattr(hashing, "FILTER_BYTES", 64)
        ours, plain = hashing.HashSet(disk), set()
        for batch in batches:
            pairs = batch.tolist()
            assert ours.contains(batch).tolist() == [pair in plain for pair in pairs]
            assert repeats(batch).tolist() == [pair in pairs[:n] for n, pair in enumerate(pairs)]
            ours.add(batch)
            plain.update(pairs)


@given(st.lists(st.lists(st.integers(0, 6), min_size=1, max_size=20), min_size=1, max_size=8), st.integers(1, 30))
def test_the_sort_on_disk_is_stable(tables, rows):
    keys = np.array(sum(tables, []), float)
    edges = np.cumsum([len(table) for table in tables])[:-1]
    with pytest.MonkeyPatch.context() as patch, closing(records.Spill()) as disk:
        patch.setattr(records, "SORT_ROWS", rows)
        patch.setattr(records, "MERGE_ROWS", rows)
        pairs = zip(np.split(keys, edges), np.split(np.arange(len(keys)), edges), strict=True)
        result = np.concatenate(list(records.sorted_by_key(pairs, disk)))
    assert result.tolist() == sorted(range(len(keys)), key=keys.__getitem__)


def test_the_duplicate_rate_of_two_million_texts():
    counter, values = DistinctCounter(), scramble(np.arange(2_000_000, dtype=np.uint64) % 1_700_000, 1)
    for some in np.split(values, 10):
        counter.add(np.rec.fromarrays([some, some], HASH))
    assert counter.duplicate_rate() == pytest.approx(0.15, abs=0.006)
