"""`--set`."""

import json

import pytest

import tokenmill
from tests.support.project import Built, sentences
from tokenmill.recipe.load import load_recipe

STAGES = [{"name": "main", "tokens": "10k", "mix": {"web": "50%", "v1.0": "50%"}}, {"mix": {"web": "1k"}}]


@pytest.fixture
def recipe(project):
    sources = {name: project.write(f"{name}.jsonl", sentences(300, prefix=name)) for name in ("web", "v1.0")}
    return project.recipe(sources, stages=STAGES)


def test_a_sweep_gives_the_bytes_of_the_edited_recipe_and_records_it(project, recipe):
    flags = "--set", "stages.main.mix={web: 80%, v1.0: 20%}", "--set", "seed=1", "--set", "seed=7", "--set=shuffle=yes"
    project.command("build", recipe, "--direct", *flags)
    built = Built(project.folder / "out")
    assert json.loads(project.command("plan", recipe, "--json", *flags).stdout)["up_to_date"]
    stages = [STAGES[0] | {"mix": {"web": "80%", "v1.0": "20%"}}, STAGES[1]]
    edited = project.build({"web": "web.jsonl", "v1.0": "v1.0.jsonl"}, stages=stages, seed=7, shuffle=True)
    assert edited.up_to_date
    assert tokenmill.build(built.folder / "manifest.json", direct=True)["id"] == built.id


@pytest.mark.parametrize(
    ("overrides", "read", "expected"),
    [
        ({"stages.stage-2.mix.web": "2k"}, lambda r: r.stages[1].mix, {"web": 2000}),
        ({"stages.1.mix": {"v1.0": 5}}, lambda r: r.stages[1].mix, {"v1.0": 5}),
        ({"sources.v1.0.max_epochs": 2}, lambda r: r.sources["v1.0"].max_epochs, 2),
        ({"sources.new": "{path: x}"}, lambda r: r.sources["new"].path, ["x"]),
        ({"tokenizer.eos": "10"}, lambda r: (r.tokenizer.path, str(r.tokenizer.eos)), ("bytes", "10")),
        ({"validation": "null"}, lambda r: r.validation, None),
        ({"dedup.near": 0.9}, lambda r: r.similarity, 0.9),
        (
            {"sources.web.quality": "[gopher, fineweb]", "sources.web.quality.gopher.min_words": "20"},
            lambda r: r.sources["web"].quality,
            {"gopher": {"min_words": 20}, "fineweb": {}},
        ),
    ],
)
def test_keys_are_dotted_and_values_are_yaml(recipe, overrides, read, expected):
    assert read(load_recipe(recipe, overrides).recipe) == expected


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"sed": 1}, '"seed"'),
        ({"sources.wbe.tokens": 1}, '"web"'),
        ({"sources.web.max_epoch": 2}, '"max_epochs"'),
        ({"stages.mian.tokens": 1}, '"main"'),
        ({"stages.main.mix.web": "80%"}, "add up to 130%"),
        ({"stages.main.mix": "{web:100%}"}, "space"),
        ({"seed": "[1"}, "--set seed"),
    ],
)
def test_a_mistake_gets_the_recipes_own_error(project, recipe, overrides, expected):
    assert expected in project.error(tokenmill.build, recipe, overrides=overrides, direct=True)


def test_the_callers_dict_is_not_changed():
    given = {"tokenizer": "bytes", "sources": {"a": {"path": "a"}}}
    assert load_recipe(given, {"sources.a.tokens": 5}).recipe.sources["a"].tokens == 5
    assert given["sources"] == {"a": {"path": "a"}}
