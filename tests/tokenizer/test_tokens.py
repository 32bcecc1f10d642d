"""Ids are GPT-2's unless said. Expected tokens come from the `tokenizers` library."""

import json
import random
import unicodedata
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import tokenizers
from huggingface_hub import hf_hub_download

from tests.support.project import library, library_encoder, sentences
from tokenmill.audit.verify import verify
from tokenmill.loader import TokenStore
from tokenmill.tokenizer import accelerator, encoder
from tokenmill.train_tokenizer import trainer

E = 50256


@pytest.fixture(params=[True, False], ids=["accelerated", "reference"])
def tokens_of(request, project, gpt2):
    def build(texts, tokenizer=gpt2, **keys):
        options = {"accelerator": request.param}
        return project.build({"a": project.write("a.jsonl", texts)}, options, tokenizer=tokenizer, **keys)

    return build


def edited(project, original, **changes):
    project.write("tokenizer/edited.json", json.dumps(json.loads(Path(original).read_text()) | changes))
    return "tokenizer/edited.json"


def added(id_, content, special=True):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": id_, "content": content, "special": special, **flags}


def test_each_document_ends_with_one_eos(tokens_of):
    built = tokens_of(["a", "hello world"])
    assert built.tokens().tolist() == [64, E, 31373, 995, E]
    assert built.offsets() == [0, 2, 5]
    assert built.manifest["dtype"] == "uint16"


def test_special_token_text_stays_text(tokens_of):
    assert tokens_of(["a<|endoftext|>b"]).tokens().tolist() == [64, 27, 91, 437, 1659, 5239, 91, 29, 65, E]


def test_a_lone_surrogate_is_repaired_and_counted(tokens_of):
    built = tokens_of(["a\ud800b"])
    assert built.tokens().tolist() == [64, 4210, 65, E]
    assert built.sources["a"]["repaired"] == 1


def test_saved_truncation_padding_and_dropout_are_off(tokens_of, project, gpt2):
    padding = {"strategy": {"Fixed": 4}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "!"}
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    model = json.loads(Path(gpt2).read_text())["model"] | {"dropout": 0.9}
    built = tokens_of(["a b c d e f", "a"], edited(project, gpt2, padding=padding, truncation=truncation, model=model))
    assert built.tokens().tolist() == [64, 275, 269, 288, 304, 277, E, 64, E]


def test_a_template_adds_no_second_eos_and_text_cannot_spell_one(tokens_of):
    built = tokens_of(["Hello there.", "a</s>b"], "google-t5/t5-small", accept="unknown-tokens")
    plain, spelled = built.documents()
    expected = library_encoder(hf_hub_download("google-t5/t5-small", "tokenizer.json"))(["Hello there."])[0]
    assert plain.tolist() == [*expected, 1]
    assert spelled.tolist().count(1) == 1
    with TokenStore(built.folder, "train") as store:
        assert store.encode("a</s>b") == spelled[:-1].tolist()


def test_bos_comes_first_and_lengths_count_text_alone(project, gpt2):
    project.write("a.jsonl", ["a", "hello world", "a b c"])
    source = {"path": "a.jsonl", "min_length": 2, "max_length": 2}
    built = project.build({"a": source}, tokenizer={"path": gpt2, "bos": "!", "eos": E})
    assert built.tokens().tolist() == [0, 31373, 995, E]
    assert built.sources["a"]["dropped"] == {"too_long": 1, "too_short": 1}


def test_two_plausible_eos_tokens_stop_the_build_unless_a_config_decides(project, gpt2):
    tokenizer = edited(project, gpt2, added_tokens=[added(E, "<|endoftext|>"), added(E + 1, "<|im_end|>")])
    sources = {"a": project.write("a.jsonl", ["a"])}
    assert "Candidates: <|endoftext|>, <|im_end|>" in project.error(project.build, sources, tokenizer=tokenizer)
    (project.folder / tokenizer).rename(project.folder / "tokenizer/tokenizer.json")
    project.write("tokenizer/tokenizer_config.json", '{"eos_token": {"content": "<|endoftext|>"}}')
    assert project.build(sources, tokenizer="tokenizer").tokens().tolist() == [64, E]


def test_an_id_of_65536_needs_uint32(project):
    model = {"type": "WordLevel", "vocab": {f"w{n}": n for n in range(65536)}, "unk_token": "w0"}
    definition = {"model": model, "pre_tokenizer": {"type": "Whitespace"}, "added_tokens": [added(65536, "<|eos|>")]}
    tokenizer = project.write("wide.json", json.dumps(definition | {"version": "1.0"}))
    sources = {"a": project.write("a.jsonl", ["w65535 w7", "  "])}
    assert "holds only up to 65,535" in project.error(project.build, sources, tokenizer=tokenizer, dtype="uint16")
    assert not list(project.folder.glob("cache/**/*.part"))
    built = project.build(sources, tokenizer=tokenizer)
    assert np.fromfile(built.folder / "train.bin", "<u4").tolist() == [65535, 7, 65536]
    assert built.sources["a"]["dropped"] == {"empty": 1}


def test_uint32_on_request_shares_the_cache(project):
    sources = {"a": project.write("a.jsonl", ["ab"])}
    project.build(sources)
    wide = project.build(sources, dtype="uint32")
    assert (wide.data(), wide.tokenized) == (np.array([97, 98, 256], "<u4").tobytes(), 0)


def test_long_runs_finish_and_decode_back(tokens_of):
    texts = ["^" * 1_000_000, " " * 1_000_000 + "."]
    with TokenStore(tokens_of(texts).folder, "train") as store:
        assert [store.decode(store[index][:-1]) for index in (0, 1)] == texts


@pytest.mark.parametrize("name", ["openai-community/gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"])
def test_random_unicode_gives_the_librarys_ids(project, name):
    chance = random.Random(7)
    planes = [(0, 0x80), (0x80, 0x3000), (0x3000, 0xD800), (0xE000, 0x20000), (0x20000, 0x110000)]
    pieces = [lambda plane=plane: chr(chance.randrange(*plane)) for plane in planes]
    pieces += [
        lambda: chance.choice([" ", "  ", "\n", "'s", "1", "<|endoftext|>", " " * 9, "\u088f", "\U000323b0"])
    ] * 3
    texts = ["".join(chance.choice(pieces)() for _ in range(chance.randint(1, 30))) for _ in range(3000)]
    texts = [text for text in texts if not text.isspace()]
    source = {"path": project.write("a.jsonl", texts), "special_tokens": "text", "accept": "lost-text"}
    built = project.build({"a": source}, tokenizer=name)
    expected, eos = (
        library_encoder(hf_hub_download(name, "tokenizer.json"))(texts),
        built.manifest["special_ids"]["eos"],
    )
    assert [document.tolist() for document in built.documents()] == [[*ids, eos] for ids in expected if ids]
    assert not built.manifest["warnings"]
    assert built.manifest["tokenizer"]["encoders"][0].startswith("gigatoken")


@pytest.mark.slow
@pytest.mark.parametrize("accelerate", [True, False])
def test_the_corpus_has_the_librarys_encoding(project, gpt2, corpus, accelerate):
    pattern = "*" if accelerate else "prose"  # the accelerated run meets the library on every document
    sources, options = {"all": f"{corpus}/{pattern}.parquet"}, {"accelerator": accelerate}
    built = project.build(sources, options, tokenizer=gpt2, shuffle=True, validation="1%")
    rows = {each["name"]: pq.read_table(each["url"]).column(1).to_pylist() for each in built.sources["all"]["inputs"]}
    for split in ("train", "val"):
        origins, documents = built.origins(split), built.documents(split)
        for start in range(0, len(origins), 500):
            texts = [rows[origin["file"]][origin["row"]] for origin in origins[start : start + 500]]
            for ids, document in zip(library_encoder(gpt2)(texts), documents[start : start + 500], strict=True):
                assert document.tolist() == [*ids, E]
    assert sum(built.sources["all"]["kept"].values()) == sum(map(len, rows.values()))


def test_a_failed_spot_check_redoes_every_accelerated_part(project, gpt2, monkeypatch):
    """The fault shows in one file's spot check. In the other file it is real, and no check sees it."""
    texts = {name: sentences(50, prefix=name) for name in ("seen", "unseen")}
    sources = {name: project.write(f"{name}.jsonl", rows) for name, rows in texts.items()}
    honest_encode, honest_agrees = accelerator.Accelerator.encode, encoder.CheckedTokenizer._agrees

    def faulty(self, texts):
        encoded = honest_encode(self, texts)
        return encoded._replace(tokens=encoded.tokens ^ 1)

    def half_blind(self, texts, *rest):
        return texts[0].as_py().startswith(b"unseen") or honest_agrees(self, texts, *rest)

    monkeypatch.setattr(accelerator.Accelerator, "encode", faulty)
    monkeypatch.setattr(encoder.CheckedTokenizer, "_agrees", half_blind)
    built = project.build(sources, tokenizer=gpt2)
    expected = library_encoder(gpt2)(texts["seen"] + texts["unseen"])
    assert [document.tolist() for document in built.documents()] == [[*ids, E] for ids in expected]
    assert "failed a spot check" in built.manifest["warnings"][0]

    later = project.build({"new": project.write("new.jsonl", ["unseen too"])}, tokenizer=gpt2)
    assert later.manifest["tokenizer"]["encoders"][0].startswith("tokenizers")


def test_no_accelerator_does_not_trust_its_parts_or_its_build(project, gpt2):
    sources = {"a": project.write("a.jsonl", ["hello world"])}
    first = project.build(sources, tokenizer=gpt2)
    second = project.build(sources, {"accelerator": False}, tokenizer=gpt2)
    assert (second.id, second.tokenized) == (first.id, 1)
    assert project.build(sources, tokenizer=gpt2).up_to_date


def test_the_accelerator_is_replaced_once_its_cache_has_grown(project, gpt2, monkeypatch):
    import gigatoken

    loads, load = [], gigatoken.Tokenizer.from_json
    monkeypatch.setattr(gigatoken.Tokenizer, "from_json", lambda data: loads.append(1) or load(data))
    monkeypatch.setattr(accelerator, "CACHE_BYTES", -(1 << 40))
    monkeypatch.setattr(accelerator, "_MEASURED_EVERY", 0)
    monkeypatch.setattr(encoder, "_loaded", {})
    built = project.build({"a": project.write("a.jsonl", ["hello world"])}, tokenizer=gpt2)
    assert built.tokens().tolist() == [31373, 995, E]
    assert len(loads) >= 3


def test_offline_the_error_points_to_the_bytes_tokenizer(project, tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    assert "tokenizer: bytes" in project.command("demo", "--direct", environment=offline, ok=False).stderr
    project.command("demo", "--direct", "--tokenizer", "bytes", environment=offline)
    assert (project.folder / "tokenmill-demo/out/train.bin").stat().st_size > 2_000_000


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M", "google-t5/t5-small"])
def test_rendered_text_gives_the_librarys_special_tokens_and_no_second_eos(project, name):
    reference = library(hf_hub_download(name, "tokenizer.json"))
    eos = "</s>" if "t5" in name else "<|endoftext|>"
    texts = [f"a{eos}b", f"<|im_start|>user\nhi<|im_end|> {eos}", "plain"]
    path = project.write("a.jsonl", texts)
    sources = {"rendered": {"path": path, "special_tokens": "parse"}, "plain": path}
    built = project.build(sources, tokenizer=name, accept="unknown-tokens")
    inner, closed, plain = (list(reference.encode(text, add_special_tokens=False).ids) for text in texts)
    end = built.manifest["special_ids"]["eos"]
    assert [each.tolist() for each in built.documents()[:3]] == [[*inner, end], closed, [*plain, end]]
    assert [each.tolist().count(end) for each in built.documents()] == [2, 1, 1, 1, 1, 1]
    assert not verify(str(built.folder)).warnings

    del built.manifest["sources"]["rendered"]["parsed"]
    project.write("out/manifest.json", json.dumps(built.manifest))
    assert "is an EOS inside a document" in project.error(verify, str(built.folder))


def test_rendered_text_gets_no_second_bos(project, gpt2):
    source = {"path": project.write("a.jsonl", ["<|endoftext|>a", "a", "<|endoftext|>"]), "special_tokens": "parse"}
    built = project.build({"a": source}, tokenizer={"path": gpt2, "bos": E})
    assert (built.tokens().tolist(), built.sources["a"]["dropped"]) == ([E, 64, E] * 2, {"empty": 1})


@pytest.mark.parametrize("seed", range(3))
def test_digits_numerals_and_missing_bytes_under_smollm2(project, seed):
    from huggingface_hub import hf_hub_download

    path, chance = hf_hub_download("HuggingFaceTB/SmolLM2-135M", "tokenizer.json"), random.Random(seed)
    usual = [*"0123456789", " ", "  ", "\n", "\n  ", "a", "the", "'s", ".", "é", "中", "<|im_end|>"]
    rare = ["²", "½", "٣", "Ⅷ", "①", "𝟗", "〇", "\x04", "\x1d", "\U00040000"]
    texts = [f"x{n}" + "".join(chance.choices(usual + rare[n % 20 :][:1], k=30)) for n in range(600)]
    built = project.build(
        {"a": project.write("a.jsonl", texts)}, tokenizer=path, accept=["lost-text", "special-tokens"]
    )
    assert [each[:-1].tolist() for each in built.documents()] == library_encoder(path)(texts)
    assert built.manifest["tokenizer"]["encoders"][0].startswith("gigatoken")


@pytest.mark.parametrize("added", [None, {"content": "m²"}, {"content": "qz", "single_word": True}])
def test_every_numeral_cuts_smollm2s_text_but_no_added_token(project, added):
    from huggingface_hub import hf_hub_download

    definition = json.loads(Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M", "tokenizer.json")).read_bytes())
    if added:
        definition["added_tokens"].append(definition["added_tokens"][0] | {"id": 49152, "special": False} | added)
    path = project.folder / project.write("smol.json", json.dumps(definition))
    numerals = [each for each in map(chr, range(0x80, 0x20000)) if unicodedata.category(each)[0] == "N"]
    texts = [f"{each}qz  {each}{each}'s m{each}\n\n{each}" for each in numerals]
    keys = {"tokenizer": {"path": str(path), "eos": "<|endoftext|>"}, "accept": ["lost-text"]}
    built = project.build({"a": project.write("a.jsonl", texts)}, **keys)
    assert [each[:-1].tolist() for each in built.documents()] == library_encoder(path)(texts)
    assert built.manifest["tokenizer"]["encoders"][0].startswith("gigatoken") == (not added)


_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
#: By family: the pattern that cuts words, the normalizer, and whether a known word skips the merges.
SHAPES = {
    "llama3": (_CONTRACTIONS + r"\p{N}{1,3}" + _REST, None, True),
    "qwen": (_CONTRACTIONS + r"\p{N}" + _REST, {"type": "NFC"}, False),
}


@pytest.mark.parametrize("family", SHAPES)
def test_the_shapes_of_llama_and_qwen_are_accelerated(project, family):
    (pattern, normalizer, ignore_merges), chance = SHAPES[family], random.Random(1)
    pieces = [*"0123456789", " ", "  ", "\n", "\r\n", ".", "):", "the", "The", "'S", "'ll", "e\u0301", "é", "中", "²"]
    texts = [f"x{n}" + "".join(chance.choices(pieces, k=40)) for n in range(1000)]
    merges = trainer.by_rustbpe(trainer.SEPARATOR.join(map(str.encode, texts[::2])), 500, pattern)
    definition = json.loads(trainer.tokenizer_files(merges, ["<|endoftext|>"], pattern)["tokenizer.json"])
    definition |= {"normalizer": normalizer, "model": definition["model"] | {"ignore_merges": ignore_merges}}
    path = project.folder / project.write(f"{family}.json", json.dumps(definition))
    built = project.build({"a": project.write("a.jsonl", texts)}, tokenizer=str(path))
    assert [each[:-1].tolist() for each in built.documents()] == library_encoder(path)(texts)
    assert built.manifest["tokenizer"]["encoders"][0].startswith("gigatoken")


def test_the_slow_way_is_said_with_its_cure_where_there_is_one(project, monkeypatch, caplog):
    monkeypatch.setattr(encoder, "_loaded", {})
    project.build({"a": project.write("a.jsonl", ["Hello."])}, tokenizer="google-t5/t5-small")
    said = [each for each in caplog.messages if "gigatoken cannot encode google-t5/t5-small" in each]
    assert len(said) == tokenizers.__version__.startswith("0.")
    assert all("pip install 'tokenizers>=1'" in each for each in said)
