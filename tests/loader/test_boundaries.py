"""Document boundaries, in plain and in packed builds, against a row-by-row reference."""

from itertools import accumulate, groupby, islice
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.loader.builds import PIECE, write_documents, write_packed
from tokenmill.errors import TokenmillError
from tokenmill.format import arrays
from tokenmill.loader import Loader, TokenStore

EOS = 0
lengths = st.lists(st.integers(2, 30), min_size=1, max_size=40)
orders = st.sampled_from(["curriculum", "sequential", "shuffled", "random"])


def documents_of(sizes):
    """An id divided by 100 is its document's number, from 1."""
    return [[*range(100 * n, 100 * n + size - 1), EOS] for n, size in enumerate(sizes, 1)]


def assert_segments(info, sizes):
    assert info["position_ids"].ravel().tolist() == [position for size in sizes for position in range(size)]
    assert info["cu_seqlens"].tolist() == [0, *accumulate(sizes)] and info["cu_seqlens"].dtype == np.int32
    assert info["max_seqlen"] == max(sizes)


@given(sizes=lengths, seq_len=st.integers(1, 40), order=orders, page=st.integers(1, 9))
def test_segments_follow_the_offsets_and_not_the_eos_id(tmp_path_factory, sizes, seq_len, order, page):
    sizes = [*sizes, -sum(sizes) % seq_len + seq_len + 1]  # so that every window is whole
    build = write_documents(tmp_path_factory.mktemp("build"), [[EOS] * size for size in sizes])
    document_at = np.repeat(np.arange(len(sizes)), sizes)
    with patch.object(arrays, "PAGE_ENTRIES", page):
        loader = Loader(build, batch_size=3, seq_len=seq_len, order=order, boundaries=True, drop_last=False)
    for step, (x, _, info) in enumerate(islice(loader, 20)):
        starts = loader.window_starts(step)
        runs = [len(list(run)) for at in starts for _, run in groupby(document_at[at : at + seq_len])]
        assert_segments(info, runs + [seq_len] * (3 - len(starts)))
        assert info["position_ids"].shape == x.shape


@given(sizes=lengths, row=st.integers(2, 24), order=orders, page=st.integers(1, 9), shards=st.booleans())
def test_packed_rows_are_served_whole_with_no_target_in_padding_or_past_the_end(
    tmp_path_factory, sizes, row, order, page, shards
):
    documents, folder = documents_of(sizes), tmp_path_factory.mktemp("build")
    build, rows = write_packed(folder, documents, row, shard_tokens=2 * row if shards else None)
    with patch.object(arrays, "PAGE_ENTRIES", page):
        loader = Loader(build, batch_size=3, seq_len=row, order=order, boundaries=True, drop_last=False)
    served = []
    for step, (x, y, info) in enumerate(islice(loader, 10 if order == "random" else None)):
        starts, segments = loader.window_starts(step).tolist(), []
        served += starts
        for i in range(3):
            pieces = rows[starts[i] // row] if i < len(starts) else []
            ids = [id for piece in pieces for id in piece]
            assert x[i].tolist() == ids + [EOS] * (row - len(ids))
            assert y[i].tolist() == ids[1:] + [-100] * (row - len(ids[1:]))
            segments += [size for size in [*map(len, pieces), row - len(ids)] if size]
        assert_segments(info, segments)
    assert order == "random" or sorted(served) == list(range(0, len(rows) * row, row))
    assert [ids.tolist() for ids in TokenStore(build)] == documents


def test_a_packed_build_needs_its_own_seq_len_and_no_extra_token(tmp_path):
    write_packed(tmp_path, documents_of([8, 5]), 8)
    with pytest.raises(TokenmillError, match="seq_len must be 8, not 7"):
        Loader(tmp_path, batch_size=1, seq_len=7)
    [(_, y)] = Loader(tmp_path, batch_size=2, seq_len=8, order="sequential", in_memory=True)
    assert y.tolist() == [[101, 102, 103, 104, 105, 106, EOS, -100], [201, 202, 203, EOS, *[-100] * 4]]


@pytest.mark.parametrize(("field", "value"), [("length", 9), ("position", 3)])
def test_damaged_pieces_are_an_error(tmp_path, field, value):
    write_packed(tmp_path, documents_of([8, 5]), 8)
    pieces = np.fromfile(tmp_path / "train.pieces.bin", PIECE)
    pieces[field][1] = value
    pieces.tofile(tmp_path / "train.pieces.bin")
    with pytest.raises(TokenmillError, match="damaged"):
        Loader(tmp_path, batch_size=2, seq_len=8).get_batch()
    with pytest.raises(TokenmillError, match="damaged"):
        TokenStore(tmp_path)[1]
