"""What a manifest and a message keep of what the user typed."""

import json
from pathlib import Path

import pytest

from tokenmill.errors import TokenmillError
from tokenmill.recipe.load import stored_recipe
from tokenmill.recipe.model import Recipe

SIGNED = "https://me:made-up@host/a.txt?sig=made-up"


def recipe(source, **keys):
    return Recipe.model_validate({"tokenizer": "bytes", "sources": {"path": source}} | keys)


def test_text_stays_as_typed_and_places_lose_their_credentials():
    typed = {"where": ['url != "http://u@x.org/?id=1&token=2"'], "separator": "http://x.org/?key=1"}
    source = {"path": [SIGNED, "http://host/get?id=1"], "validation_split": SIGNED, **typed}
    stored = stored_recipe(recipe(source, tokenizer=SIGNED, decontaminate={"path": SIGNED}))
    assert typed.items() <= stored["sources"]["path"].items()
    assert stored["sources"]["path"]["path"] == ["https://host/a.txt", "http://host/get?id=1"]
    assert "made-up" not in json.dumps(stored)


def test_a_later_key_is_stored_only_when_it_is_set():
    released = json.loads((Path(__file__).parents[1] / "released/build/manifest.json").read_text())["recipe"]
    assert stored_recipe(Recipe.model_validate(released)) == released
    later = recipe({"path": "a", "special_tokens": "text", "accept": "x", "quotes": "none"}, accept=["y"])
    assert Recipe.model_validate(json.loads(json.dumps(stored_recipe(later)))) == later


@pytest.mark.parametrize(
    ("query", "stays"),
    [("id=1&lang=en", True), ("id=1&sig=a", False), ("api_key=a", False), ("t=0123456789abcdef", False)],
)
def test_a_message_keeps_a_query_that_holds_no_secret(query, stays):
    shown = "http://x.org/" + f"?{query}" * stays
    assert str(TokenmillError(f'url != "http://x.org/?{query}" is odd')) == f'url != "{shown}" is odd'
