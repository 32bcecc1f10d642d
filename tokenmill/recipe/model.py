"""The recipe's keys and their types. docs/recipe.md describes them."""

import codecs
import os
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StrictBool

from tokenmill.recipe.amounts import ALL, parse_amount, parse_count
from tokenmill.recipe.where import parse_comparison

MAX_ROW_TOKENS = 1 << 24
_SWITCHES = dict.fromkeys(("true", "yes", "y", "on"), True) | dict.fromkeys(
    ("false", "no", "n", "off", "none", "null", "nil"), False
)


def _text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _switch(value: Any) -> Any:
    """These words are tokens of most vocabularies, and nobody means those. An id still names one."""
    return _SWITCHES.get(value.lower(), value) if isinstance(value, str) else value


def _budget(value: Any) -> int | str:
    return ALL if _lower(value) == ALL else parse_amount(value)


def _holdout(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(name): parse_count(count) for name, count in value.items()}
    return parse_amount(value)


def _comparison(text: str) -> str:
    parse_comparison(text)
    return text


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f'"{name}" is not an encoding. Try utf-8, utf-16, cp1252 or latin-1.') from None
    return codecs.lookup(name).name.removesuffix("-sig")


def _unescape(text: str) -> str:
    """YAML reads escapes only inside double quotes, which is easy to miss."""
    return text.replace("\\n", "\n").replace("\\t", "\t").replace("\r\n", "\n")


Text = Annotated[str, Field(min_length=1), BeforeValidator(_text)]
Texts = Annotated[list[Text], BeforeValidator(_listed)]
Count = Annotated[int, BeforeValidator(parse_count)]
Positive = Annotated[int, Field(gt=0), BeforeValidator(parse_count)]
Holdout = Annotated[int | str | dict[str, int], BeforeValidator(_holdout)]
SpecialToken = Annotated[StrictBool | int | str | None, BeforeValidator(_switch)]
Format = Literal["parquet", "arrow", "jsonl", "json", "csv", "tsv", "text", "tar", "zip"]


class _Keys(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, defer_build=True)


class TokenizerChoice(_Keys):
    path: Text
    revision: Text | None = None
    eos: SpecialToken = None
    bos: SpecialToken = None


class Input(_Keys):
    """Where rows come from and how to read them."""

    hub: Text | None = None
    config: Texts = []
    split: Text | None = None
    revision: Text | None = None
    path: Texts = []
    format: Annotated[Format, BeforeValidator(_lower)] | None = None
    encoding: Annotated[str, AfterValidator(_encoding)] = "utf-8"
    separator: Annotated[Text, AfterValidator(_unescape)] | None = None
    quotes: Annotated[Literal["csv", "none"], BeforeValidator(_lower)] | None = None
    field: Text | None = None
    text: Texts = []
    where: Annotated[list[Annotated[str, AfterValidator(_comparison)]], BeforeValidator(_listed)] = []
    on_bad_row: Annotated[Literal["stop", "skip"], BeforeValidator(_lower)] = "stop"
    max_bad_rows: Count = 1000


class Source(Input):
    tokens: Annotated[Positive | None, BeforeValidator(lambda v: None if _lower(v) == ALL else v)] = None
    min_length: Count = 0
    max_length: Positive | None = None
    max_epochs: Annotated[float, Field(ge=1, le=10_000)] = 1.0
    order_by: Text | None = None
    validation_split: Texts = []
    local: bool = False
    special_tokens: Annotated[Literal["text", "parse"], BeforeValidator(_lower)] | None = None
    accept: Texts = []


class Evaluation(Input):
    name: Text | None = None
    ngram: Annotated[int, Field(ge=1, le=1000)] = 13


class Stage(_Keys):
    name: Text | None = None
    tokens: Positive | None = None
    mix: dict[str, Annotated[int | str, BeforeValidator(_budget)]]


class BestFit(_Keys):
    best_fit: Annotated[int, Field(ge=2, le=MAX_ROW_TOKENS), BeforeValidator(parse_count)]


class Recipe(_Keys):
    """What to build. Takes the same keys and spellings as a recipe file."""

    tokenizer: Annotated[
        TokenizerChoice, BeforeValidator(lambda v: {"path": v} if isinstance(v, str | os.PathLike) else v)
    ]
    output: Text | None = None
    cache: Text | None = None
    seed: int = 0
    dtype: Annotated[Literal["auto", "uint16", "uint32"], BeforeValidator(_lower)] = "auto"
    shuffle: bool = True
    validation: Holdout | None = None
    test: Holdout = 0
    shard_tokens: Positive | None = None
    sources: dict[str, Source]
    stages: list[Stage] = []
    dedup: Annotated[Literal["exact"], BeforeValidator(_lower)] | None = None
    decontaminate: Annotated[list[Evaluation], BeforeValidator(_listed)] = []
    packing: BestFit | None = None
    accept: Texts = []
