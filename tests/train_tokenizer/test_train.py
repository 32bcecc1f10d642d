"""`tokenmill train-tokenizer`, and what can be done with its folder."""

import json
import signal
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from tests.support.project import Project, finish, library, library_encoder, sentences
from tests.support.servers import wait_for

TEXTS = sentences(1500)
SPECIALS = ["<|user|>", "<|end|>", "<｜tool｜>", "ab"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """By the command, from a recipe that names the folder before it exists."""
    project = Project(tmp_path_factory.mktemp("trained"))
    recipe = project.recipe({"[red]web": project.write("a.jsonl", TEXTS)}, tokenizer="tok")
    flags = [each for token in [*SPECIALS, "<|endoftext|>", "ab"] for each in ("--special", token)]
    project.done = project.command("train-tokenizer", recipe, "--vocab-size", "1k", "--to", "tok", *flags)
    project.file = project.folder / "tok/tokenizer.json"
    project.library = library(project.file)
    return project


def test_the_vocabulary_has_exactly_its_size(trained):
    assert sorted(json.loads(trained.file.read_text())["model"]["vocab"].values()) == list(range(1000))
    assert [trained.library.token_to_id(token) for token in ["<|endoftext|>", *SPECIALS]] == list(range(995, 1000))


def test_it_says_what_it_does_and_how_well(trained):
    assert "Reading [red]web" in trained.done.stderr and "Learning 739 merges" in trained.done.stderr
    row = next(line for line in trained.done.stdout.splitlines() if line.startswith("[red]web"))
    rate = sum(map(len, TEXTS)) / sum(map(len, library_encoder(trained.file)(TEXTS)))
    assert float(row.split()[-1]) == pytest.approx(rate, rel=0.05) and rate > 2
    assert "<|endoftext|> is 995" in trained.done.stdout and "tokenmill build" in trained.done.stdout


@given(parts=st.lists(st.text() | st.sampled_from([*SPECIALS, " ", " .", "\r\n", "\0", "Ġ", "e\u0301", TEXTS[0]])))
def test_any_text_survives(trained, parts):
    (ids,) = library_encoder(trained.file)([text := "".join(parts)])
    assert trained.library.decode(ids, skip_special_tokens=False) == text


def test_the_recipe_builds_with_it_on_the_accelerator(trained):
    built = trained.run(str(trained.folder / "recipe.yaml"))
    assert [each.tolist() for each in built.documents()] == [
        [*ids, 995] for ids in library_encoder(trained.file)(TEXTS)
    ]
    assert all(name.startswith("gigatoken") for name in built.manifest["tokenizer"]["encoders"])
    assert [each for each in built.manifest["warnings"] if not each.startswith("[special-tokens]")] == []


old_library = pytest.mark.skipif(not hasattr(tokenizers, "trainers"), reason="it needs tokenizers 0.2x")


@old_library
def test_transformers_loads_it(trained):
    loaded = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(trained.file.parent)
    assert (len(loaded), loaded.eos_token_id, set(loaded.all_special_ids)) == (1000, 995, set(range(995, 1000)))
    text = "<｜tool｜> Don't , é 中 .<|end|>"
    assert loaded.decode(ids := loaded.encode(text)) == text and (ids[0], ids[-1]) == (998, 997)


@old_library
def test_it_compresses_as_the_librarys_own_trainer_does(project, train):
    train(project.recipe({"a": project.write("a.jsonl", TEXTS)}), 1000)
    peer, byte_level = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers.ByteLevel
    peer.pre_tokenizer = byte_level(add_prefix_space=False)
    peer.train_from_iterator(
        TEXTS, tokenizers.trainers.BpeTrainer(vocab_size=999, initial_alphabet=byte_level.alphabet())
    )
    unseen = sentences(3000)[1500:]
    ours = sum(map(len, library_encoder(project.folder / "tok/tokenizer.json")(unseen)))
    assert ours == pytest.approx(sum(map(len, peer.encode_batch(unseen))), rel=0.01)


def test_the_same_recipe_gives_the_same_file_and_another_is_not_replaced(project, train):
    recipe, tok = project.recipe({"a": project.write("a.jsonl", TEXTS)}), project.folder / "tok"
    assert train(recipe, sample=20_000).path == "tok"
    first = (tok / "tokenizer.json").read_bytes()
    project.write("tok/tokenizer_config.json", config := '{"eos_token": "<|endoftext|>", "chat_template": "mine"}')
    project.write("tok/chat_template.jinja", "mine")
    assert not train(recipe, sample=20_000).is_new and (tok / "tokenizer_config.json").read_text() == config
    for change in ({"entries": 401}, {"overrides": {"seed": "1"}}):
        assert "pass --overwrite" in project.error(train, recipe, sample=20_000, **change)
    assert (tok / "tokenizer.json").read_bytes() == first
    project.write("tok/added_tokens.json", '{"<old>": 400}')
    assert train(recipe, sample=20_000, overwrite=True, overrides={"seed": "1"}).is_new
    assert (tok / "tokenizer.json").read_bytes() != first
    assert {each.name for each in tok.iterdir()} == {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}


def test_too_little_text_gives_the_size_that_works(project, train):
    recipe = project.recipe({"a": project.write("a.txt", "abcd xyz abcd")})  # ab, abc or cd, abcd, " abcd", and 3
    assert "could reach 264 entries" in project.error(train, recipe, 50_000) and not (project.folder / "tok").exists()
    assert "could reach 264 entries" in project.error(train, recipe, 265)
    assert train(recipe, 264).sources["a"] == (13, 0, 0)
    assert train(recipe, 257, to="bytes").path == "./bytes"
    large = project.recipe({"a": project.write("a.jsonl", TEXTS)})
    assert "raise --sample" in project.error(train, large, 50_000, to="other", sample=5000)


def test_the_recipes_own_eos_and_bos_are_in_it(project, train):
    recipe = project.recipe(
        {"a": project.write("a.jsonl", TEXTS)}, tokenizer={"path": "tok", "eos": "</s>", "bos": "<s>"}
    )
    assert train(recipe, to="other").specials == {"<|endoftext|>": 399}
    assert train(recipe, specials=["<s>", "<pad>"]).specials == {"</s>": 397, "<s>": 398, "<pad>": 399}
    assert project.run(recipe).documents()[0][[0, -1]].tolist() == [398, 397]


def test_a_folder_among_the_inputs_is_not_one_of_them(project, train):
    project.write("data/a.jsonl", TEXTS)
    recipe = project.recipe({"a": "data"}, tokenizer="data/tok")
    assert train(recipe, to="data/tok").is_new and not train(recipe, to="data/tok").is_new
    assert len(project.run(recipe).documents()) == len(TEXTS)


def test_a_manifest_runs_no_code_unasked_and_keeps_its_tokenizer(project, train):
    project.write("fix.py", "def fix(text):\n    return text.upper()\n")
    project.build({"a": {"path": project.write("a.jsonl", TEXTS), "map": "fix.py:fix"}})
    manifest = str(project.folder / "out/manifest.json")
    assert "--allow-code" in project.error(train, manifest)
    assert train(manifest, allow_code=True).is_new and not train(str(project.folder / "recipe.yaml")).is_new
    assert "holds a build" in project.error(train, manifest, to="out", overwrite=True)


def test_it_writes_to_s3(project, train, s3):
    recipe = project.recipe({"a": project.write("a.jsonl", TEXTS)}, tokenizer=f"{s3}/tok")
    assert train(recipe, to=f"{s3}/tok").path is None
    assert project.run(recipe).manifest["special_ids"]["eos"] == 399


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"entries": 257, "specials": ["<a>"]}, "Give from 258"),
        ({"entries": 10**9}, "to 1,048,576"),
        ({"specials": [""]}, "cannot be a special token"),
        ({"specials": ["#"]}, "cannot be a special token"),
        ({"specials": ["<é>"]}, "decoded as other text"),
        ({"specials": ["<\udcff>"]}, "not valid text"),
        ({"to": "a.txt"}, "takes a folder"),
        ({"to": "tok/tokenizer.json"}, "takes a folder"),
    ],
)
def test_refusals(project, train, keys, words):
    assert words in project.error(train, project.recipe({"a": project.write("a.txt", "text")}), **keys)


@pytest.mark.parametrize(("typed", "expected"), [("500MB", 5e8), ("1.5 gb", 1.5e9), ("2MiB", 2 << 20), ("30k", 3e4)])
def test_sizes(project, typed, expected):
    from tokenmill.cli.console import parse_size

    assert parse_size("--sample", typed) == expected
    assert all("like 500MB" in project.error(parse_size, "--sample", each, 1) for each in ("0", "-1MB", "10%", "1,5GB"))


def test_ctrl_c_ends_the_trainer_too(project):
    project.write("slow/rustbpe.py", "import time\ntime.sleep(60)\n")
    recipe = project.recipe({"a": project.write("a.txt", "text")})
    environment = {"PYTHONPATH": ":".join([str(project.folder / "slow"), *sys.path])}
    process = project.start("train-tokenizer", recipe, "--vocab-size", 258, "--to", "tok", environment=environment)
    command = psutil.Process(process.pid)

    def trainers():
        return [each for each in command.children() if "tokenmill.train_tokenizer.trainer" in each.cmdline()]

    wait_for(trainers, "the trainer")
    (child,) = trainers()
    process.send_signal(signal.SIGINT)
    assert finish(process, ok=False).returncode == 130 and not (project.folder / "tok").exists()
    wait_for(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE, "its end")


def test_going_on_to_chat_as_the_docs_say(project, train):
    page = (Path(__file__).parents[2] / "docs/tokenizer.md").read_text()
    project.write("tok/chat_template.jinja", page.split("```jinja\n")[1].split("```")[0])
    messages = [{"role": "user", "content": TEXTS[0]}, {"role": "assistant", "content": TEXTS[1]}]
    chat = {"path": project.write("chat.jsonl", [{"messages": messages}]), "messages": "messages"}
    recipe = project.recipe({"chat": chat, "text": project.write("a.jsonl", TEXTS)}, tokenizer="tok")
    train(recipe, specials=["<|im_start|>", "<|im_end|>"])
    built, encode = project.run(recipe, strict=True), library_encoder(project.folder / "tok/tokenizer.json")
    asked, opening, reply, newline = encode([f"user\n{TEXTS[0]}", "assistant\n", TEXTS[1], "\n"])
    before = [398, *asked, 399, *newline, 398, *opening]
    assert built.documents()[0].tolist() == [*before, *reply, 399, *newline, 397]
    mask = np.unpackbits(np.fromfile(built.folder / "train.mask.bin", np.uint8), bitorder="little")
    assert mask[: built.offsets()[1]].tolist() == [0] * len(before) + [1] * (len(reply) + 1) + [0, 0]


def test_combining_marks_stay_in_their_words(project):
    texts = [f"किताब\nน้ำ\n{text}" for text in TEXTS[:300]]
    recipe = project.recipe({"a": project.write("a.jsonl", texts)}, tokenizer="tok")
    project.command("train-tokenizer", recipe, "--vocab-size", "400", "--to", "tok")
    encode = library_encoder(project.folder / "tok/tokenizer.json")
    assert [len(ids) for ids in encode(["किताब", "น้ำ"])] == [1, 1]
    built = project.run(recipe)
    assert [each[:-1].tolist() for each in built.documents()] == encode(texts)
    assert built.manifest["tokenizer"]["encoders"][0].startswith("gigatoken")
