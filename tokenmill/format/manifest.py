"""The shape of `manifest.json`, shared by the builder and every reader. docs/format.md describes it."""

import json
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from types import UnionType
from typing import Any, Literal, NotRequired, TypedDict, Union, cast, get_args, get_origin, get_type_hints, is_typeddict

from tokenmill.errors import TokenmillError
from tokenmill.storage.writer import StoredFile

MANIFEST = "manifest.json"
LATEST = "latest.json"
FORMAT = "tokenmill"
FORMAT_VERSION = 1
#: Of a build with masks, which a reader of the first version would train on whole.
MASKED_VERSION = 2
CHAT_TEMPLATE = "chat_template.jinja"
#: In val and test under `split_by`: a hash of each group, so that a later build keeps them out.
GROUPS_SUFFIX = ".groups.bin"
#: What the runs before this build had served, for a build that is made `after` this one.
SERVED = "served.bin"
SERVED_SIGNATURES = "served.signatures.bin"

#: One record of `SPLIT.pieces.bin`, as a NumPy dtype.
PIECE = [("position", "<u8"), ("document", "<u8"), ("start", "<u4"), ("length", "<u4")]


class Shard(TypedDict):
    file: str
    tokens: int
    sha256: str


class Span(TypedDict):
    """A stretch of a split: a stage of `train`, or one source's range in `val` and `test`."""

    name: str
    start: int
    end: int
    first_document: int
    documents: int
    padding: int
    hash: str  # of the span's tokens and boundaries, wherever it lies and however it is sharded
    asked: dict[str, int | None]  # tokens by source; None stands for all, or for a share
    delivered: dict[str, int]
    trained: NotRequired[dict[str, int]]  # of the delivered, in a split with masks
    text_bytes: NotRequired[int]  # in val and test, of its documents' UTF-8. Ready-made ids have none
    ramp: NotRequired[dict[str, list[float]]]  # each source's share at the start and at the end, from 0 to 1


class Split(TypedDict):
    tokens: int  # as stored, padding included
    padding: int
    documents: int
    shards: list[Shard]
    spans: list[Span]
    sources: NotRequired[list[str]]  # what the numbers in `SPLIT.sources.bin` stand for
    trained: NotRequired[int]  # only a split with `SPLIT.mask.bin` has it


class Packing(TypedDict):
    row_tokens: int
    cut_documents: int  # training documents in more than one piece
    cut_by_concatenation: int  # those that would cross a row's edge without packing


class TokenizerRecord(TypedDict):
    name: str
    revision: str | None
    sha256: str
    encoders: list[str]
    own_eos: NotRequired[bool]  # whether the EOS is the one that its config names


class InputRecord(TypedDict):
    name: str  # as in the `file` column of `SPLIT.docs.parquet`
    url: str
    size: int
    identity: str
    order_name: str  # the path below the pattern's fixed prefix, which seeds the file's place
    format: str
    compression: str | None
    options: NotRequired[str]


class UnitRecord(TypedDict):
    inputs: list[int]  # indices into the source's inputs
    start: int
    end: int | None
    sampled: NotRequired[bool]
    lane: NotRequired[list[int]]  # its number, and its stored bytes
    parts: list[str]  # a digest of each part's texts and their places


class NoteRecord(TypedDict):
    """Something legal and seldom meant in the rows that a source read."""

    count: int
    of: int  # rows, tokens or bytes
    example: str  # the first, by file and row
    detail: str


class Excerpt(TypedDict):
    source: str
    file: str
    row: int | None
    byte: int | None  # in place of a row whose number is not known
    text: str  # its start


class DroppedExample(Excerpt):
    tokens: NotRequired[int]  # unless it was dropped before encoding
    value: NotRequired[Any]  # the signal that failed its threshold, or the language
    match: NotRequired[Excerpt]  # the chosen document that a duplicate matched


class ThresholdRecord(TypedDict):
    rule_set: str  # the reason that its drops count under
    name: str
    meaning: str
    bound: Literal["min", "max"]
    limit: float
    dropped: int  # documents that failed no earlier threshold
    dropped_tokens: int
    edges: list[float]
    counts: list[int]  # of all judged documents, between the edges. The outer two also hold what lies beyond


class ServedRecord(TypedDict):
    """What the runs before this build had served of the rows that a source read."""

    documents: int
    tokens: int
    left: int  # tokens of those rows that may still be trained on, this build's among them
    read_whole: bool  # or else the source holds more


class SourceRecord(TypedDict):
    asked: int | None  # training tokens; None stands for all
    delivered: dict[str, int]  # tokens by split, repeats included and padding not
    kept: dict[str, int]  # rows by split, each counted once
    dropped: dict[str, int]  # rows by reason
    rows_read: int  # the sum of kept and dropped
    repaired: int  # rows in which a lone surrogate became U+FFFD
    epochs: float
    bytes_per_token: float
    lengths: list[int]  # entry k counts the training documents of 2**k to 2**(k+1) - 1 tokens
    duplicate_rate: float
    bad_rows: list[str]
    left_out: list[str]  # files that were found and not read
    revision: str | None
    inputs: list[InputRecord]  # only those that the build read
    units: list[UnitRecord]
    validation_units: list[UnitRecord]
    notes: NotRequired[dict[str, NoteRecord]]  # by kind; the first release took none
    dropped_tokens: NotRequired[dict[str, int]]  # by reason, for rows that were encoded
    dropped_bytes: NotRequired[dict[str, int]]  # of text, by reason, for rows that were not
    examples: NotRequired[dict[str, list[DroppedExample]]]  # by reason, or by threshold as in "gopher.min_words"
    thresholds: NotRequired[list[ThresholdRecord]]  # in the order in which they are tried
    languages: NotRequired[dict[str, int]]  # documents by code, under `language`
    trained: NotRequired[dict[str, int]]  # tokens by split, for splits with masks
    masked: NotRequired[bool]  # it holds conversations, or prompts and completions
    parsed: NotRequired[bool]  # its documents may hold special tokens: it is rendered text, or ready-made ids
    served: NotRequired[ServedRecord]
    unread: NotRequired[list[str]]  # the names of the files that it has and did not read, up to a thousand
    files: NotRequired[int]  # how many it has, read or not
    bytes: NotRequired[int]  # of them all, as stored
    read_whole: NotRequired[bool]
    code: NotRequired[str]  # the SHA-256 of the file that `map` names
    scorer: NotRequired[str]  # a hash of the model or the file that `score` names
    blocked: NotRequired[str]  # a hash of each list of `block_domains`
    cutoffs: NotRequired[dict[str, list[float]]]  # by condition of `keep` and `repeat`: its score, and its tie-break
    repeated: NotRequired[int]  # the training tokens of a pass that `repeat` has added
    split_by: NotRequired[str]
    fim: NotRequired[list[int]]  # the markers before the prefix, the suffix and the middle


class Contamination(TypedDict):
    source: str
    file: str
    words: str


class EvaluationRecord(TypedDict):
    name: str
    ngram: int
    items: int
    too_short: int
    dropped: int
    examples: list[Contamination]
    revision: str | None
    digest: str  # of the items' texts


class TemplateRecord(TypedDict):
    name: str
    sha256: str
    variables: dict[str, str]


class SplitsFromRecord(TypedDict):
    build: str  # its URL
    id: str
    sources: dict[str, SourceRecord]  # of the build that first held these splits out


class AfterRecord(TypedDict):
    build: str
    id: str
    state: dict[str, Any] | None  # the loader's; None stands for the whole build
    addresses: NotRequired[bool]  # whether `served.bin` knows some documents by file and row
    served: dict[str, dict[str, int]]  # "documents" and "tokens" that its run served, and "left", by its sources


class Manifest(TypedDict):
    format: str
    format_version: int
    status: Literal["complete", "publishing"]
    id: str
    fingerprint: str
    name: str
    created: str
    tokenmill: str
    bytes_version: NotRequired[int]  # releases with the same number make the same bytes
    uses: NotRequired[dict[str, str]]  # the state of each file and library that it was made with
    dtype: Literal["uint16", "uint32"]
    vocab_size: int  # the largest id, plus one
    special_ids: dict[str, int | None]  # "eos", and "bos" or None
    tokenizer: TokenizerRecord
    packing: Packing | None
    splits: dict[str, Split]
    files: dict[str, StoredFile]  # every file of the build but the manifest, shards too
    samples: NotRequired[dict[str, str]]  # by a large file's SHA-256, that of a few ranges of it
    recipe: dict[str, Any]
    recipe_folder: str
    smoke: bool
    sources: dict[str, SourceRecord]
    duplicate_rate: float
    evaluations: list[EvaluationRecord]
    warnings: list[str]
    chat_template: NotRequired[TemplateRecord]
    splits_from: NotRequired[SplitsFromRecord]
    after: NotRequired[AfterRecord]


def version_for(splits: Iterable[Split]) -> int:
    return MASKED_VERSION if any("trained" in split for split in splits) else FORMAT_VERSION


def sources_of(manifest: Manifest, split: str) -> dict[str, SourceRecord]:
    """Return the sources that a split's documents came from. Those of a carried split are another build's."""
    carried = manifest.get("splits_from")
    return carried["sources"] if carried and split != "train" else manifest["sources"]


#: The keys without which no token can be read. The others say how the build was made.
_FOR_TOKENS: dict[Any, set[str]] = {
    Manifest: {"id", "dtype", "vocab_size", "special_ids", "packing", "splits", "files", "samples"},
    Span: {"name", "start", "end", "hash"},
    Packing: {"row_tokens"},
}


def _inconsistent(manifest: Manifest, tokens_only: bool) -> Iterator[str]:
    if manifest["special_ids"].keys() != {"eos", "bos"} or "train" not in manifest["splits"]:
        yield "it lacks a special id or the train split"
    if manifest["format_version"] != version_for(manifest["splits"].values()):
        yield "its format version and its splits disagree on whether it has masks"
    width = 2 if manifest["dtype"] == "uint16" else 4
    for name, split in manifest["splits"].items():
        if sum(shard["tokens"] for shard in split["shards"]) != split["tokens"]:
            yield f"the shards of {name} do not add up"
        if ("trained" in split) != (f"{name}.mask.bin" in manifest["files"]):
            yield f"it describes the masks of {name} in two ways"
        for shard in () if tokens_only else split["shards"]:
            file = manifest["files"].get(shard["file"])
            if not file or (file["bytes"], file["sha256"]) != (shard["tokens"] * width, shard["sha256"]):
                yield f"it describes {shard['file']} in two ways"


def parse_manifest(data: bytes, where: str, *, tokens_only: bool = False) -> Manifest:
    """Read the manifest of a finished build, or say why the build at `where` cannot be used.

    It has no checksum of its own, so each key is checked. With `tokens_only`, only those that a loader reads.
    """
    try:
        manifest = json.loads(data)
    except ValueError as error:
        raise TokenmillError(f"{where}: {MANIFEST} is damaged ({error}). Run the build again.") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise TokenmillError(f"{where}: {MANIFEST} was not written by tokenmill.")
    if manifest.get("format_version") not in (FORMAT_VERSION, MASKED_VERSION):
        raise TokenmillError(
            f"{where} has format version {manifest.get('format_version')}, and this tokenmill reads "
            f"versions {FORMAT_VERSION} and {MASKED_VERSION}. Upgrade tokenmill."
        )
    if manifest.get("status") != "complete":
        raise TokenmillError(
            f"{where} is being published, or its build was stopped while publishing. "
            "Wait, or run the same `tokenmill build` again."
        )
    faults = misshapen(manifest, Manifest, _FOR_TOKENS if tokens_only else {})
    if fault := next(faults, None) or next(_inconsistent(cast(Manifest, manifest), tokens_only), None):
        raise TokenmillError(f"{where}: {MANIFEST} is damaged ({fault}). Copy it again, or build its recipe again.")
    return cast(Manifest, manifest)


TOKENSTORE_FORMAT = "vimeml_sentence_tokens_v1"
TOKENSTORE_FIELDS = {
    "status": "complete",
    "format": TOKENSTORE_FORMAT,
    "token_dtype": "uint16_le",
    "offset_dtype": "uint64_le",
    "offset_unit": "tokens",
}


_hints = cache(get_type_hints)


@cache
def _shape(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    return dict if is_typeddict(kind) else get_origin(kind) or kind, get_args(kind)


def misshapen(value: Any, kind: Any, only: Mapping[Any, set[str]], key: str = "") -> Iterator[str]:
    """Yield the keys that are absent or of the wrong type. `only` limits some TypedDicts to a few of their keys."""
    shape, inner = _shape(kind)
    if shape in (Union, UnionType):  # always of one type and None
        yield from () if value is None else misshapen(value, inner[0], only, key)
    elif shape is Literal:
        if value not in inner:
            yield f"{key[1:]} is not one of {', '.join(inner)}"
    elif shape is not Any and type(value) is not shape and (type(value), shape) != (int, float):
        yield f"{key[1:]} is not of type {shape.__name__}"
    elif is_typeddict(kind):
        for name, hint in _hints(kind).items():
            if type(value.get(name)) is hint or (kind in only and name not in only[kind]):
                continue
            if name in value:
                yield from misshapen(value[name], hint, only, f"{key}.{name}")
            elif name in kind.__required_keys__:
                yield f"{key}.{name} is missing"[1:]
    elif shape in (dict, list):
        for index, item in value.items() if shape is dict else enumerate(value):
            if type(item) is not inner[-1]:
                yield from misshapen(item, inner[-1], only, f"{key}.{index}")
