import math
import random
from collections import defaultdict

import numpy as np
import pytest

pytest.importorskip("numba")
from tokenmill.filters.dedup import index
from tokenmill.filters.dedup.index import BUCKET, NearIndex
from tokenmill.filters.dedup.signatures import SIGNATURE, signatures_of
from tokenmill.tables.records import Spill
from tokenmill.tokenizer.utf8 import binary_array


@pytest.fixture
def small_tables(monkeypatch):
    monkeypatch.setattr(index, "BLOCK", 50)
    monkeypatch.setattr(index, "WINDOW", 300)
    monkeypatch.setattr(index, "FILTER_WORDS", 256)


def signed(documents):
    return signatures_of(binary_array([" ".join(words).encode() for words in documents]))


def words(chance, count):
    return [f"w{chance.getrandbits(40)}" for _ in range(count)]


def jaccard(one, other):
    one, other = (set(zip(*(each[at:] for at in range(5)), strict=False)) for each in (one, other))
    return len(one & other) / len(one | other)


def families(seed, count):
    """Signatures of a few templates, each with more or fewer slots of its own, or of an earlier one."""
    chance, signatures = np.random.default_rng(seed), np.empty(count, SIGNATURE)
    slots = signatures["slots"]
    slots[:] = chance.integers(0, 1 << 16, slots.shape)
    for row in range(3, count):
        shared = chance.random(128) < chance.choice([0, 0.45, 0.7, 0.75, 0.85, 0.97, 1])
        slots[row, shared] = slots[chance.integers(chance.choice([3, row])), shared]
    return signatures


def one_by_one(signatures, similarity):
    """The position of the earliest new one that each matches, by dictionaries."""
    slots, width, table, found = signatures["slots"], index._band_width(similarity), defaultdict(list), []
    for row, own in enumerate(slots):
        keys = [(at, own[at : at + width].tobytes()) for at in range(0, 129 - width, width)]
        proposed = sorted({other for key in keys for other in table[key][:BUCKET]})
        agreeing = (slots[proposed] == own).sum(1) >= math.ceil(similarity * 128)
        found.append(proposed[agreeing.argmax()] if agreeing.any() else -1)
        for key in keys if found[-1] < 0 else ():
            table[key].append(row)
    return found


@pytest.mark.parametrize("similarity", [0.5, 0.8, 0.93, 1])
@pytest.mark.parametrize("batch", [7, 120, 2000])
def test_verdicts_are_those_of_one_at_a_time_however_they_are_batched(small_tables, similarity, batch):
    signatures, chance, spill = families(batch, 900), random.Random(batch), Spill()
    near, claimed, found = NearIndex(spill, similarity), [], []
    while (start := len(found)) < len(signatures):
        matches = near.matches(signatures[start : start + batch])
        taken = matches[: chance.randint(len(matches) // 2, len(matches))]
        positions = [*claimed, *range(start, start + len(taken)), -1]
        found += [positions[match] for match in taken]
        new = start + np.flatnonzero(taken < 0)
        near.add(signatures[new])
        claimed += new.tolist()
        spill.put(np.zeros(3, np.uint8))  # others write there too
    assert found == one_by_one(signatures, similarity)
    assert 50 < len(near) == len(claimed) < 850


def test_copies_may_be_claimed_and_the_first_is_named(small_tables):
    signatures, near = families(0, 3), NearIndex(Spill(), 0.8)
    assert near.matches(signatures[:0]).tolist() == []
    near.add(signatures[[0] * 400 + [1] * 400])
    assert near.matches(signatures[[2, 1, 0, 2]]).tolist() == [-1, 400, 0, 800]


@pytest.mark.parametrize("length", [24, 200])
def test_planted_pairs_are_found_at_nine_tenths_and_spared_at_six(length):
    chance = random.Random(length)
    pages = [words(chance, length) for _ in range(2000)]
    grams = length - 4
    changed = [grams // 19] * 1000 + [math.ceil(grams / 4)] * 1000
    twins = [page[:-count] + words(chance, count) for page, count in zip(pages, changed, strict=True)]
    true = np.array([jaccard(*pair) for pair in zip(pages, twins, strict=True)])
    assert 0.9 <= true[:1000].min() < 0.91 and 0.59 < true[1000:].max() <= 0.6
    found = NearIndex(Spill(), 0.8).matches(signed(pages + twins))
    assert (found[:2000] == -1).all()
    assert (found[2000:3000] == np.arange(1000)).mean() >= 0.99
    assert (found[3000:] >= 0).mean() <= 0.001


def test_the_pages_of_one_template_are_kept_and_their_near_copies_still_found():
    chance = random.Random(0)
    template = words(chance, 124)
    pages = [template + words(chance, 40) for _ in range(4000)]
    twins = [page[:-8] + words(chance, 8) for page in pages[-1000:]]
    assert jaccard(pages[0], pages[1]) == 0.6 and jaccard(pages[-1], twins[-1]) >= 0.9
    found = NearIndex(Spill(), 0.8).matches(signed(pages + twins))
    assert (found[:4000] >= 0).mean() <= 0.001
    assert (found[4000:] >= 0).mean() >= 0.99
