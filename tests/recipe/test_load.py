import pytest

import tokenmill
from tokenmill.recipe.load import load_recipe

CLEAN = "tokenizer: bytes\noutput: out\ncache: cache\nvalidation: 0\nsources:\n  a:\n    path: a.jsonl\n"


def problems(project, text):
    project.write("a.jsonl", ["one", "two"])
    return project.error(project.run, str(project.folder / project.write("recipe.yaml", text)))


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        "\n\n# My mix\n---\n" + CLEAN.replace("\n", "  \n\n"),
        CLEAN + "    text:\nshard_tokens: null\ndedup: ~\n",
    ],
)
def test_a_recipe_as_people_save_it(project, saved):
    loaded = [load_recipe(project.folder / project.write("recipe.yaml", text)) for text in (CLEAN, saved)]
    assert loaded[0] == loaded[1]
    assert not loaded[0].problems


def test_yaml_guesses_nothing(project):
    text = "tokenizer: bytes\nsources:\n  no: {hub: a/b, revision: 0123, tokens: 2,000,000, config: 1.10}\n"
    text += "  2024: &shared {path: x, separator: '\\n\\n'}\n  null: {<<: *shared, path: y}\n"
    sources = load_recipe(project.folder / project.write("recipe.yaml", text)).recipe.sources
    assert list(sources) == ["no", "2024", "null"]
    assert (sources["no"].revision, sources["no"].tokens, sources["no"].config) == ("0123", 2_000_000, ["1.10"])
    assert (sources["null"].path, sources["null"].separator) == (["y"], "\n\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "  a: {path: b}\n", 'line 8: duplicate key "a", first on line 6'),
        (CLEAN + "    max_lenght: 5\n", 'line 8: sources.a: unknown key "max_lenght". Did you mean "max_length"?'),
        (CLEAN.replace("output", "Output"), 'Did you mean "output"?'),
        (CLEAN.replace("validation: 0", "validation: 0.1"), "write 10%"),
        (CLEAN.replace("tokenizer: bytes\n", ""), 'the key "tokenizer" is missing'),
        ("My recipe\n" + CLEAN, "line 2: not valid YAML"),
        (CLEAN.replace("    path", "\tpath"), "Indent with spaces"),
        (CLEAN.encode("utf-16"), "Save the recipe as UTF-8"),
        ("", "is not a recipe"),
        (CLEAN + "  b:\n", "sources.b should hold keys"),
        (CLEAN + "  b: {text: x}\n", "either hub"),
        (CLEAN + "    encoding: klingon\n", "is not an encoding"),
        (CLEAN + "    split: test\n", "has no splits"),
        (CLEAN + "    separator: x\n", "separator cuts text files"),
        (CLEAN + "stages: [{tokens: 1k, mix: {a: 90%}}]", "add up to 90%"),
        (CLEAN + "stages: [{mix: {a: 100%}}]", "needs the stage's tokens"),
        (CLEAN + "stages: [{tokens: 100, mix: {a: 30}}]", "add up to 30, not its 100"),
        (CLEAN + "stages: [{mix: {aa: 5}}]", 'Did you mean "a"?'),
        (CLEAN + "    tokens: 5\nstages: [{mix: {a: 5}}]", "Remove its tokens"),
        (CLEAN.replace("validation: 0", "validation: 60%\ntest: 40%"), "nothing to train on"),
        (CLEAN.replace("output: out", "output: out/{time}"), "only {date} and {id}"),
        (CLEAN + "dtype: int8\n", 'not "int8"'),
    ],
)
def test_a_mistake_is_named(project, text, message):
    assert message in problems(project, text)


def test_all_mistakes_come_together_before_any_tokenizing(project, gpt2):
    project.write("good.jsonl", ["fine"])
    project.write("code.jsonl", [{"id": "1", "body": "x"}])
    project.write("file", "")
    sources = {"good": {"path": "good.jsonl", "tokenz": 1}, "gone": "nowhere/*.jsonl", "code": "code.jsonl"}
    message = project.error(project.build, sources, tokenizer={"path": gpt2, "eos": "<eos>"}, output="file/out")
    assert "has 5 problems" in message
    for expected in ('"tokenz"', "nowhere", "Its text columns: id, body. Set text: body.", '"<eos>"', "cannot write"):
        assert expected in message
    assert not list(project.folder.glob("cache/**/*.part"))


def test_a_dict_and_a_recipe_object_build_alike(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    project.write("a.jsonl", ["one", "two"])
    keys = {"tokenizer": "bytes", "validation": 0, "sources": {2024: {"path": project.folder / "a.jsonl"}}}
    first = tokenmill.build(keys, direct=True)
    second = tokenmill.build(tokenmill.Recipe(**keys), output=project.folder / "other", direct=True)
    assert first["id"] == second["id"]
    assert list(first["sources"]) == ["2024"]
    assert (project.folder / "out/recipe/train.bin").stat().st_size == 16


@pytest.mark.parametrize(
    ("shares", "counts"),
    [(["33.3%"] * 3, [1000] * 3), (["33%"] * 3, [1000] * 3), (["16.7%", "16.7%", "66.7%"], [501, 500, 1999])],
)
def test_rounded_shares_are_taken_in_proportion(project, shares, counts):
    sources = {name: project.write(f"{name}.jsonl", [name * 9] * 300) for name in "abc"}
    built = project.build(sources, stages=[{"tokens": 3000, "mix": dict(zip("abc", shares, strict=True))}])
    assert [source["asked"] for source in built.sources.values()] == counts
    wrong = [{"tokens": 3000, "mix": {"a": "33.3%", "b": "33.3%", "c": "33.1%"}}]
    assert "add up to 99.7%" in project.error(project.build, sources, stages=wrong)


def test_several_sources_need_stages_and_masks_need_packing():
    sources = {"web": {"path": "web"}, "chat": {"path": "chat", "messages": "messages"}}
    recipe = {"tokenizer": "bytes", "sources": sources}
    stages, packing = load_recipe(recipe).problems
    assert "stages: mixed" in stages and "stages: in_order" in stages
    assert "packing: {best_fit: 2048}" in packing and "packing: concatenate" in packing
    assert load_recipe(recipe | {"shuffle": False, "packing": "concatenate"}).problems == []
    wrong = load_recipe(recipe | {"stages": "mix", "packing": "best_fit"}).problems
    assert "Write mixed, in_order, or a list" in wrong[0] and "{best_fit: 2048}" in wrong[1]


def test_mixed_is_one_stage_in_proportion_and_in_order_is_one_for_each_source(project):
    sources = {
        "a": {"path": project.write("a.jsonl", [f"a{n:08}" for n in range(900)]), "tokens": 6000},
        "b": project.write("b.jsonl", [f"b{n:08}" for n in range(200)]),
    }
    firsts = [text[0] for text in project.build(sources, stages="mixed", shuffle=True).texts()]
    assert len(firsts) == 800
    assert all(abs(firsts[start : start + 100].count("a") - 75) <= 2 for start in range(0, 800, 100))
    in_order = project.build(sources, stages="in_order", shuffle=True)
    assert [text[0] for text in in_order.texts()] == ["a"] * 600 + ["b"] * 200
