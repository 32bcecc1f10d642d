"""The recipe as a manifest holds it: enough to build again, and no credential."""

from typing import Any

from pydantic import BaseModel

from tokenmill.errors import without_credentials
from tokenmill.recipe.model import Recipe

#: The keys that name a place. Any other value is the user's own text, and a changed `where` picks other rows.
_PLACES = {"path", "validation_split", "output", "cache", "chat_template", "splits_from", "build", "state"}
#: Every release knows these. It refuses a key that it does not know, so the others are stored only when they are set.
_FIRST_KEYS = frozenset(
    """tokenizer output cache seed dtype shuffle validation test shard_tokens sources stages dedup decontaminate packing
    path revision eos bos hub config split format encoding separator text where on_bad_row max_bad_rows tokens
    min_length max_length max_epochs order_by validation_split local name ngram mix best_fit""".split()  # noqa: SIM905
)


def _stored(value: Any, is_place: bool) -> Any:
    if isinstance(value, BaseModel):
        return {
            key: _stored(getattr(value, key), key in _PLACES)
            for key, field in type(value).model_fields.items()
            if key in _FIRST_KEYS or getattr(value, key) != field.default
        }
    if isinstance(value, dict):
        return {name: _stored(item, False) for name, item in value.items()}
    if isinstance(value, list):
        return [_stored(item, is_place) for item in value]
    return without_credentials(value) if is_place and isinstance(value, str) else value


def stored_recipe(recipe: Recipe) -> dict[str, Any]:
    return _stored(recipe, False)
