"""Which tokenizer a recipe means, and what it knows of it."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.project import library_encoder
from tokenmill.errors import TokenmillError
from tokenmill.loader import TokenStore
from tokenmill.recipe.model import TokenizerChoice
from tokenmill.tokenizer.resolve import bytes_tokenizer, resolve_tokenizer


def resolved(path, **keys):
    return resolve_tokenizer(TokenizerChoice(path=str(path), **keys), ".")


def added(id_, content, **flags):
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": id_, "content": content, "special": True, **plain, **flags}


def byte_level(*contents):
    definition = json.loads(bytes_tokenizer())
    definition["added_tokens"] += [added(257 + number, content) for number, content in enumerate(contents)]
    return definition


def folder(project, definition, **beside):
    for name, content in {"tokenizer": definition, **beside}.items():
        project.write(f"tok/{name}.json", json.dumps(content))
    return project.folder / "tok"


def llama():
    """As Llama 2's first tokenizer.json, with a padding token added later."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    space = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    back = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    return {
        "version": "1.0",
        "added_tokens": [added(n, t, normalized=True) for n, t in [*enumerate(pieces[:3]), (len(pieces), "<pad>")]],
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, space]},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Sequence", "decoders": [back, {"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {
            "type": "BPE",
            "vocab": {piece: id_ for id_, piece in enumerate(pieces)},
            "merges": ["▁ a"],
            "unk_token": "<unk>",
            "byte_fallback": True,
        },
    }


@pytest.mark.parametrize(
    "beside",
    [
        {"added_tokens": {"<new>": 257}},
        {"tokenizer_config": {"added_tokens_decoder": {"257": {"content": "<new>", "special": False}}}},
    ],
)
def test_a_token_that_only_another_file_adds_has_its_id(project, beside):
    sources, path = {"a": project.write("a.jsonl", ["a<new>"])}, str(folder(project, byte_level()))
    assert project.build(sources, tokenizer=path).tokens().tolist() == [*b"a<new>", 256]
    folder(project, byte_level(), **beside)
    built = project.build(sources, tokenizer=path)
    assert (built.tokens().tolist(), built.manifest["vocab_size"]) == ([97, 257, 256], 258)
    assert library_encoder(built.folder / "tokenizer.json")(["a<new>"]) == [[97, 257]]
    shutil.rmtree(path)
    assert project.run(str(built.folder / "manifest.json"), output=str(project.folder / "again")).id == built.id


def test_specials_that_only_the_config_names_join_the_vocabulary_in_order(project):
    config = {"additional_special_tokens": ["<x>"], "pad_token": "<pad>", "eos_token": "<end>", "unk_token": "a"}
    tokenizer = resolved(folder(project, byte_level(), tokenizer_config=config))
    assert (tokenizer.eos, tokenizer.vocab_size) == (257, 260)
    assert tokenizer.special_spellings == ("<|endoftext|>", "<end>", "<pad>", "<x>")


def test_a_config_that_adds_nothing_leaves_the_file_and_so_the_cache_keys(project):
    config = {"added_tokens_decoder": {"256": added(256, "<|endoftext|>")}, "eos_token": "<|endoftext|>"}
    path = folder(project, byte_level(), tokenizer_config=config)
    assert resolved(path).data == (path / "tokenizer.json").read_bytes()


@pytest.mark.parametrize("id_", [97, 300])
def test_an_added_token_with_an_id_that_cannot_be_is_named(project, id_):
    with pytest.raises(TokenmillError, match=f'"<new>" is not in tokenizer.json.* the id {id_}'):
        resolved(folder(project, byte_level(), added_tokens={"<new>": id_}))


@pytest.mark.parametrize("word", [False, "false", "False", "no", "none", "None", "off", "null"])
def test_a_word_for_no_is_no_bos_and_cannot_be_the_eos(gpt2, word):
    assert TokenizerChoice(path=gpt2, bos=word).bos is False
    assert resolved(gpt2, bos=word).bos is None
    with pytest.raises(TokenmillError, match="eos cannot be turned off"):
        resolved(gpt2, eos=word)


@pytest.mark.parametrize("word", [True, "true", "yes", "on"])
def test_a_word_for_yes_is_the_tokenizers_own(project, gpt2, word):
    tokenizer = resolved(folder(project, llama()), bos=word, eos=word)
    assert (tokenizer.bos, tokenizer.eos) == (1, 2)
    with pytest.raises(TokenmillError, match="names no BOS"):
        resolved(gpt2, bos=word)


def test_other_words_are_not_taken_for_tokens_but_ids_are(gpt2):
    with pytest.raises(TokenmillError, match='would be the word "auto"'):
        resolved(gpt2, bos="auto")
    assert [resolved(gpt2, bos=id_).bos for id_ in (0, "0", 1, "9562")] == [0, 0, 1, 9562]


def test_bos_false_is_a_change_and_a_manifest_that_took_it_for_a_word_rebuilds(project):
    sources = {"a": project.write("a.jsonl", ["a"])}
    project.build(sources)
    off = project.build(sources, tokenizer={"path": "bytes", "bos": False})
    assert (off.up_to_date, off.tokens().tolist()) == (False, [97, 256])
    word = project.build(sources, tokenizer={"path": "bytes", "bos": 102})
    word.manifest["recipe"]["tokenizer"]["bos"] = "false"
    project.write("out/manifest.json", json.dumps(word.manifest))
    again = project.run(str(word.folder / "manifest.json"), output=str(project.folder / "again"))
    assert again.tokens().tolist() == [102, 97, 256]


def test_normalized_specials_build_and_stay_text(project):
    tokenizer = {"path": str(folder(project, llama())), "bos": "<s>"}
    built = project.build({"a": project.write("a.jsonl", ["a </s> <pad>"])}, tokenizer=tokenizer)
    text = [262, 259, *(3 + byte for byte in b"</s>"), 259, 3 + ord("<"), 3 + ord("p"), 260, 3 + ord("d"), 3 + ord(">")]
    assert built.tokens().tolist() == [1, *text, 2]
    with TokenStore(built.folder, "train") as store:
        assert store.encode("a </s> <pad>") == text
        assert store.decode([262, 263]) == " a<pad>"


@pytest.mark.parametrize("name", ["tokenizer.model", "m/tokenizer.model", "m", "gone/spiece.model"])
def test_a_sentencepiece_model_is_told_the_way(project, name):
    project.write("m/tokenizer.model", b"\n\x0e\n\x05<unk>")
    with pytest.raises(TokenmillError, match=r"tokenizer\.json.*save_pretrained"):
        resolve_tokenizer(TokenizerChoice(path=name), str(project.folder))


@pytest.mark.parametrize("name", ["cl100k_base", "o200k_base", "gpt-4o", "tiktoken:gpt2", "a/qwen.tiktoken"])
def test_a_tiktoken_name_is_told_the_way(name):
    with pytest.raises(TokenmillError, match=r"tiktoken encoding.*tokenizer\.json.*convert_tiktoken_to_fast"):
        resolved(name)


@pytest.fixture
def local_hub(hub, tmp_path, monkeypatch):
    return hub.serve_this_process(tmp_path, monkeypatch)


@pytest.fixture
def model(local_hub):
    """Its EOS is named only in special_tokens_map.json, and is not the one that looks like it."""
    files = {"tokenizer": byte_level("<stop>"), "tokenizer_config": {}, "special_tokens_map": {"eos_token": "<stop>"}}
    local_hub.files = {f"{name}.json": json.dumps(content).encode() for name, content in files.items()}
    local_hub.push("some/model", local_hub.files)
    return "some/model"


def test_the_special_tokens_map_is_fetched_and_then_nothing_is(local_hub, model):
    assert resolved(model).eos == 257
    local_hub.requests.clear()
    assert (resolved(model).eos, local_hub.requests) == (257, [])


def test_a_download_that_lacks_the_map_is_completed(local_hub, model):
    from huggingface_hub import hf_hub_download

    for name in ("tokenizer.json", "tokenizer_config.json"):
        hf_hub_download(model, name)
    assert resolved(model).eos == 257


@pytest.mark.parametrize("name", ["tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"])
@pytest.mark.parametrize("fault", ["hang up", 500, 403])
@pytest.mark.parametrize("by_url", [False, True])
def test_only_a_404_means_absent(local_hub, model, quick_retries, name, fault, by_url):
    path = f"{local_hub.url}/files/tokenizer.json" if by_url else model
    local_hub.refusal = lambda asked: fault if asked.endswith(name) else None
    for _ in range(2):
        with pytest.raises(TokenmillError, match=name):
            resolved(path)
    local_hub.refusal = lambda asked: None
    assert resolved(path).eos == 257


def test_what_its_model_expects(project, gpt2):
    plain, with_bos = resolved(gpt2), resolved(folder(project, llama()))
    assert (plain.bos, plain.unknown, plain.loses_text) == (None, None, False)
    assert (with_bos.bos, with_bos.unknown, with_bos.loses_text) == (1, 0, False)
    path = folder(project, byte_level("<|im_end|>"), tokenizer_config={"eos_token": "<|im_end|>"})
    assert (resolved(path).eos, resolved(path, eos="<|im_end|>").eos) == (256, 257)


def test_a_bpe_with_no_unknown_token_and_a_missing_byte_loses_text(project, gpt2):
    definition = json.loads(Path(gpt2).read_text())
    del definition["model"]["vocab"]["X"]
    assert resolved(folder(project, definition)).loses_text
