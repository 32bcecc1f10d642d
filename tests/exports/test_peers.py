"""Other trainers' own readers give our exports back. tests/peer-readers.txt installs them."""

import importlib
import os
import warnings
from itertools import accumulate, chain, pairwise

import numpy as np
import pytest

from tokenmill import TokenmillError
from tokenmill.exports.export import export
from tokenmill.loader import Loader

SEQUENCE = 32

pytestmark = pytest.mark.slow


def reader(module):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about GPU libraries that reading does not need
        if os.environ.get("TOKENMILL_TEST_PEERS") == "1":
            return importlib.import_module(module)
        return pytest.importorskip(module, exc_type=ImportError)


@pytest.fixture(params=["sharded", "wide"])
def written(request, builds, tmp_path):
    """Exports a build whole and per stage, and gives each set of files with the documents it should hold."""

    def write(format_name):
        built = builds(request.param)
        export(str(built), format_name, str(tmp_path / "whole"))
        export(str(built), format_name, str(tmp_path / "stages"), per_stage=True)
        train, anneal = built.documents(), built.manifest["splits"]["train"]["spans"][1]["first_document"]
        for folder, split, documents in [
            ("whole", "train", train),
            ("whole", "val", built.documents("val")),
            ("stages/01-main", "train", train[:anneal]),
            ("stages/02-anneal", "train", train[anneal:]),
        ]:
            yield tmp_path / folder, split, documents, np.dtype(built.manifest["dtype"])

    return write


def in_whole_sequences(values):
    values = list(values)
    return values[: len(values) // SEQUENCE * SEQUENCE]


def test_megatron(written):
    module = reader("megatron.core.datasets.indexed_dataset")
    for folder, split, documents, _ in written("megatron"):
        dataset = module.IndexedDataset(str(folder / split))
        assert [dataset[i].tolist() for i in range(len(dataset))] == documents
        assert dataset.document_indices.tolist() == list(range(len(documents) + 1))


def test_datatrove(written):
    module = reader("datatrove.utils.dataset")
    for folder, split, documents, dtype in written("nanotron"):
        dataset = module.DatatroveFileDataset(
            str(folder / split / f"{split}.ds"),
            SEQUENCE - 1,
            token_size=dtype.itemsize,
            return_positions=True,
        )
        items = [dataset[i] for i in range(len(dataset))]
        assert [t for item in items for t in item["input_ids"].tolist()] == in_whole_sequences(chain(*documents))
        # Its positions come from our index, and start again at each document and each sequence.
        places = in_whole_sequences(place for document in documents for place in range(len(document)))
        expected = [min(place, i % SEQUENCE) for i, place in enumerate(places)]
        assert [place for item in items for place in item["positions"].tolist()] == expected


def test_olmo_core(written):
    module, utilities = reader("olmo_core.data"), reader("olmo_core.data.utils")
    for folder, split, documents, dtype in written("olmo"):
        path = str(folder / f"{split}.npy")
        ids = {"pad_token_id": 50256, "eos_token_id": 50256, "vocab_size": 50257}
        dataset = module.NumpyFSLDataset(path, sequence_length=SEQUENCE, dtype=dtype.type, **ids)
        tokens = [token for i in range(len(dataset)) for token in dataset[i]["input_ids"].tolist()]
        assert tokens == in_whole_sequences(chain(*documents))
        edges = utilities.iter_document_indices(path, use_array_if_local=False, dtype=dtype.type)
        assert list(edges) == list(pairwise(accumulate(map(len, documents), initial=0)))


def test_olmo_core_reads_the_masks_and_finds_the_same_documents(project, tmp_path):
    project.write("a.jsonl", [{"q": "?" * number, "a": "!" * 5} for number in range(1, 40)])
    built = project.read("a.jsonl", prompt="q", completion="a")
    export(str(built.folder), "olmo", str(tmp_path / "to"))
    path, ids = str(tmp_path / "to/train.npy"), {"pad_token_id": 256, "eos_token_id": 256, "vocab_size": 257}
    masks = [path.replace(".npy", ".mask.npy")]
    dataset = reader("olmo_core.data").NumpyFSLDataset(path, sequence_length=SEQUENCE, label_mask_paths=masks, **ids)
    read = [trained for i in range(len(dataset)) for trained in dataset[i]["label_mask"].tolist()]
    assert read == in_whole_sequences(built.tokens() != ord("?"))
    edges = reader("olmo_core.data.utils").iter_document_indices(path, eos_token_id=256, dtype=np.uint16)
    assert list(edges) == list(pairwise(built.offsets()))
    with pytest.raises(TokenmillError, match="holds loss masks"):
        Loader(tmp_path / "to", dtype="uint16", batch_size=1, seq_len=8)


def test_what_their_own_writers_make_is_a_source(project):
    import torch

    documents = [[*text.encode(), 256] for text in ("one text", "another", "a third")]
    builder = reader("megatron.core.datasets.indexed_dataset").IndexedDatasetBuilder(str(project.folder / "m.bin"))
    tokenized = reader("datatrove.pipeline.tokens.tokenizer").TokenizedFile(str(project.folder / "d"), "a.ds")
    for ids in documents:
        builder.add_document(torch.tensor(ids), [2, len(ids) - 2])
        tokenized.write(ids, None)
    builder.finalize(str(project.folder / "m.idx"))
    tokenized.close()
    for source in ("m.idx", {"path": "d", "format": "tokens"}):
        assert [each.tolist() for each in project.build({"a": source}).documents()] == documents
