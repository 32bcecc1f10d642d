"""The recipe's keys and their types. docs/recipe.md describes them."""

import codecs
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, StrictBool, TypeAdapter

from tokenmill.errors import suggest
from tokenmill.recipe.amounts import ALL, is_share, parse_amount, parse_count, parse_ramp, parse_rank, parse_repeats
from tokenmill.recipe.quality import Overrides, parse_languages, parse_quality
from tokenmill.recipe.where import parse_comparison

MAX_ROW_TOKENS = 1 << 24
DEFAULT_SIMILARITY = 0.8
REDACTED = ("email", "ip")
_SWITCHES = dict.fromkeys(("true", "yes", "y", "on"), True) | dict.fromkeys(
    ("false", "no", "n", "off", "none", "null", "nil"), False
)


def _text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [] if value is None else [value]


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _switch(value: Any) -> Any:
    """Read words such as "no" as switches. They are tokens of most vocabularies, and nobody means those."""
    return _SWITCHES.get(value.lower(), value) if isinstance(value, str) else value


def _budget(value: Any) -> int | str:
    if (ramp := parse_ramp(value)) is not None:
        return ramp
    return ALL if _lower(value) == ALL else parse_amount(value)


def _dedup(value: Any) -> Any:
    if value is None or _lower(value) == "exact":
        return _lower(value)
    if _lower(value) == "near":
        return {"near": DEFAULT_SIMILARITY}
    if not isinstance(value, dict) or list(map(_lower, value)) != ["near"]:
        raise ValueError(f'"{value}" is no way to dedup. Write exact, near, or {{near: {DEFAULT_SIMILARITY}}}.')
    typed = str(next(iter(value.values())) or DEFAULT_SIMILARITY).strip()
    number = re.fullmatch(r"(\d*\.?\d+) ?(%?)", typed)
    if not number or not 0.5 <= (similarity := float(number[1]) / (100 if number[2] else 1)) <= 1:
        raise ValueError(f'near takes a similarity from 0.5 to 1, such as {DEFAULT_SIMILARITY}, not "{typed}".')
    return {"near": similarity}


def _redacted(value: Any) -> list[str]:
    kinds = [kind for each in _listed(value) for kind in re.split(r"[,\s]+", str(each).strip().lower())]
    for kind in kinds:
        if kind not in REDACTED:
            raise ValueError(f'"{kind}" cannot be redacted. {suggest(kind, REDACTED)}')
    return [kind for kind in REDACTED if kind in kinds]


def _function(text: str) -> str:
    file, _, name = text.rpartition(":")
    if not file.strip() or not name.strip().isidentifier():
        raise ValueError(f'"{text}" does not name a function. Write it like clean.py:fix.')
    return f"{file.strip()}:{name.strip()}"


def _rate(value: Any) -> Any:
    if not is_share(value := str(value).strip()):
        raise ValueError(f'"{value}" is not a share of the documents. Write it like 50%.')
    return parse_amount(value) or "0%"


def _short_for(key: str) -> BeforeValidator:
    """Let a plain value stand for a section that holds only this key."""
    return BeforeValidator(lambda value: value if isinstance(value, Mapping | BaseModel | None) else {key: value})


def _typed(key: str, value: Any) -> Any:
    """Give a value the type that a loader's state has.

    A recipe's scalars are read as text, and a loader's state has numbers and switches.
    """
    if isinstance(value, dict):
        return {name: _typed(name, item) for name, item in value.items()}
    if isinstance(value, list):
        return [_typed(key, item) for item in value]
    is_literal = isinstance(value, str) and re.fullmatch(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?|true|false", value)
    return json.loads(value) if is_literal and key not in ("build", "hash", "name", "source") else value


def _state(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        return json.loads(value)
    return _typed("", value) if isinstance(value, dict) else _text(value)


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
    """Expand typed escapes. YAML reads them only inside double quotes, which is easy to miss."""
    return text.replace("\\n", "\n").replace("\\t", "\t").replace("\r\n", "\n")


Text = Annotated[str, Field(min_length=1), BeforeValidator(_text)]
Texts = Annotated[list[Text], BeforeValidator(_listed)]
Count = Annotated[int, BeforeValidator(parse_count)]
Positive = Annotated[int, Field(gt=0), BeforeValidator(parse_count)]
Holdout = Annotated[int | str | dict[str, int], BeforeValidator(_holdout)]
SpecialToken = Annotated[StrictBool | int | str | None, BeforeValidator(_switch)]
Role = Literal["system", "developer", "user", "assistant", "tool", "tool_call"]
Format = Literal["parquet", "arrow", "jsonl", "json", "csv", "tsv", "text", "warc", "tokens", "tar", "zip"]


class _Keys(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, defer_build=True)


class TokenizerChoice(_Keys):
    path: Text
    revision: Text | None = None
    eos: SpecialToken = None
    bos: SpecialToken = None
    chat_template: Text | None = None


class Input(_Keys):
    """The keys that say where rows come from and how to read them."""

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
    messages: Texts = []
    user: Texts = []
    assistant: Text | None = None
    system: Text | None = None
    history: Text | None = None
    roles: dict[Annotated[str, AfterValidator(str.lower)], Annotated[Role, BeforeValidator(_lower)]] = {}
    prompt: Texts = []
    completion: Text | None = None
    where: Annotated[list[Annotated[str, AfterValidator(_comparison)]], BeforeValidator(_listed)] = []
    on_bad_row: Annotated[Literal["stop", "skip"], BeforeValidator(_lower)] = "stop"
    max_bad_rows: Count = 1000

    @property
    def templated(self) -> bool:
        return bool(self.messages or self.user)


FunctionName = Annotated[Text, AfterValidator(_function)]


class Map(_Keys):
    function: FunctionName
    columns: Texts = []


class Score(_Keys):
    column: Text | None = None
    model: Text | None = None
    revision: Text | None = None
    label: Text | None = None
    function: FunctionName | None = None


class BlockDomains(_Keys):
    path: Annotated[Texts, Field(min_length=1)]
    column: Text = "url"


class Fim(_Keys):
    rate: Annotated[str, BeforeValidator(_rate)]
    prefix: Text | None = None
    suffix: Text | None = None
    middle: Text | None = None


@dataclass(frozen=True)
class TokenShape:
    """What the documents of a source of ready-made ids must be like."""

    eos: int
    bos: int | None
    vocab_size: int
    dtype: str
    masks: bool


class Source(Input):
    tokens: Annotated[Positive | None, BeforeValidator(lambda v: None if _lower(v) == ALL else v)] = None
    min_length: Count = 0
    max_length: Positive | None = None
    max_epochs: Annotated[float, Field(ge=1, le=10_000)] = 1.0
    unique_tokens: Positive | None = None
    order_by: Text | None = None
    validation_split: Texts = []
    local: bool = False
    special_tokens: Annotated[Literal["text", "parse"], BeforeValidator(_lower)] | None = None
    train_on: Annotated[Literal["assistant", "last", "completion", "all"], BeforeValidator(_lower)] = "assistant"
    train_flag: Text | None = None
    ids: Text | None = None
    dtype: Annotated[Literal["uint16", "uint32", "int32", "int64"], BeforeValidator(_lower)] | None = None
    block_domains: Annotated[BlockDomains | None, _short_for("path")] = None
    extract: Annotated[Literal["fast", "precise", "none"], BeforeValidator(_lower)] | None = None
    map: Annotated[Map | None, _short_for("function")] = None
    redact: Annotated[list[str], BeforeValidator(_redacted)] = []
    quality: Annotated[Overrides, BeforeValidator(parse_quality)] = {}
    language: Annotated[list[str], BeforeValidator(parse_languages)] = []
    score: Annotated[Score | None, _short_for("column")] = None
    keep: Annotated[str, BeforeValidator(lambda typed: parse_rank(typed).text)] | None = None
    repeat: Annotated[dict[str, int], BeforeValidator(parse_repeats)] = {}
    split_by: Text | None = None
    fim: Annotated[Fim | None, _short_for("rate")] = None
    accept: Texts = []
    _shape: TokenShape | None = PrivateAttr(None)

    @property
    def shape(self) -> TokenShape | None:
        """Set by the plan, once the files have turned out to hold ready-made ids."""
        return self._shape

    def with_shape(self, shape: TokenShape) -> "Source":
        shaped = self.model_copy()
        shaped._shape = shape
        return shaped

    @property
    def is_chat(self) -> bool:
        return bool(self.templated or self.prompt)

    @property
    def masked(self) -> bool:
        return self.is_chat or bool(self.shape and self.shape.masks)

    @property
    def ranks(self) -> list[str]:
        """The conditions of `keep` and `repeat`."""
        return list(dict.fromkeys(filter(None, [self.keep, *self.repeat])))

    @property
    def transforms(self) -> bool:
        """Whether the text that is encoded may differ from the text that is read."""
        return bool(self.map or self.redact or self.is_chat)

    @property
    def runs_user_code(self) -> bool:
        return bool(self.map or (self.score and self.score.function))

    @property
    def runs_python(self) -> bool:
        """Whether each document goes through code that holds Python's lock."""
        return bool(self.transforms or self.language or self.block_domains or (self.score and not self.score.column))


class Evaluation(Input):
    name: Text | None = None
    ngram: Annotated[int, Field(ge=1, le=1000)] = 13


class Stage(_Keys):
    name: Text | None = None
    tokens: Positive | None = None
    mix: dict[str, Annotated[int | str, BeforeValidator(_budget)]]


class BestFit(_Keys):
    best_fit: Annotated[int, Field(ge=2, le=MAX_ROW_TOKENS), BeforeValidator(parse_count)]


class After(_Keys):
    build: Text
    state: Annotated[Any, BeforeValidator(_state)] = None  # a file's path, or the state itself


def _stages(value: Any) -> Any:
    """Check the form that was meant, so that an error does not list what the other forms lack."""
    if not isinstance(value, str):
        return TypeAdapter(list[Stage]).validate_python(value)
    if (word := re.sub(r"[ -]", "_", value.lower())) not in ("mixed", "in_order"):
        raise ValueError(f'"{value}" is no way to combine sources. Write mixed, in_order, or a list of stages.')
    return word


def _packing(value: Any) -> Any:
    if not isinstance(value, str):
        return None if value is None else BestFit.model_validate(value)
    if value.lower() != "concatenate":
        raise ValueError(f'"{value}" is no way to pack. Write concatenate, or a row size as in {{best_fit: 2048}}.')
    return value.lower()


class Recipe(_Keys):
    """What to build. Takes the same keys and spellings as a recipe file."""

    tokenizer: Annotated[TokenizerChoice, _short_for("path")]
    output: Text | None = None
    cache: Text | None = None
    seed: int = 0
    dtype: Annotated[Literal["auto", "uint16", "uint32"], BeforeValidator(_lower)] = "auto"
    shuffle: bool = True
    validation: Holdout | None = None
    test: Holdout = 0
    shard_tokens: Positive | None = None
    sources: dict[str, Source]
    stages: Annotated[list[Stage] | Literal["mixed", "in_order"], BeforeValidator(_stages)] = []
    dedup: Annotated[str | dict[str, float] | None, BeforeValidator(_dedup)] = None
    decontaminate: Annotated[list[Evaluation], BeforeValidator(_listed)] = []
    packing: Annotated[BestFit | Literal["concatenate"] | None, BeforeValidator(_packing)] = None
    splits_from: Text | None = None
    after: Annotated[After | None, _short_for("build")] = None
    accept: Texts = []

    @property
    def listed_stages(self) -> list[Stage]:
        """The stages that are written out. `mixed` and `in_order` take their budgets from the sources."""
        return self.stages if isinstance(self.stages, list) else []

    @property
    def row_tokens(self) -> int | None:
        """The size of a best-fit row. None when documents lie end to end."""
        return self.packing.best_fit if isinstance(self.packing, BestFit) else None

    @property
    def similarity(self) -> float | None:
        """The similarity at which two documents are near-duplicates."""
        return self.dedup["near"] if isinstance(self.dedup, dict) else None

    @property
    def has_plain_text(self) -> bool:
        return any(not each.masked and each.special_tokens != "parse" for each in self.sources.values())

    @property
    def carries_splits(self) -> bool:
        return bool(self.splits_from or self.after)
