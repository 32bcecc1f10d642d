"""Find what a source's keys name besides its data: functions, a model, lists of domains, and the markers of `fim`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import orjson

from tokenmill.errors import TokenmillError
from tokenmill.plan.modules import UserCode, find_code
from tokenmill.plan.pinned import MovedInputs
from tokenmill.plan.side_files import SideFile, model_file, side_file
from tokenmill.recipe.load import LoadedRecipe
from tokenmill.recipe.model import Fim
from tokenmill.storage.location import Location
from tokenmill.tokenizer.resolve import Tokenizer, token_ids

if TYPE_CHECKING:
    pass


#: DeepSeek's `hole` stands before the suffix, and its `end` before the middle.
_USUAL = {
    "prefix": r"fim.?(prefix|begin)|PRE",
    "suffix": r"fim.?(suffix|hole)|SUF",
    "middle": r"fim.?(middle|end)|MID",
}
_PIECES = ("a", " b", "c\n", "  d", ".", " ", "E")


class Markers(NamedTuple):
    prefix: int
    suffix: int
    middle: int


def find_markers(fim: Fim, tokenizer: Tokenizer) -> Markers:
    definition = orjson.loads(tokenizer.data)
    ids, added = token_ids(definition), [token["content"] for token in definition.get("added_tokens") or []]
    found = []
    for key, usual in _USUAL.items():
        if named := getattr(fim, key):
            spellings = [named] if named in added else []
        else:
            spellings = [each for each in added if re.fullmatch(rf"▁?[<\[][|｜]?({usual})[|｜]?[>\]]", each)]
        if len(spellings) != 1:
            lack = f'no special token "{named}"' if named else f"no one usual marker for the {key}"
            raise TokenmillError(
                f"fim needs three special tokens, and {tokenizer.name} has {lack}. Name them, as in fim: {{rate: "
                f"{fim.rate}, prefix: TOKEN, suffix: TOKEN, middle: TOKEN}}. Or take a tokenizer that has them, which "
                "train-tokenizer makes with --special '<|fim_prefix|>' --special '<|fim_suffix|>' --special "
                "'<|fim_middle|>'."
            )
        found.append(ids[spellings[0]])
    if len({*found} - {tokenizer.eos, tokenizer.bos}) < len(found):
        raise TokenmillError("fim needs three different tokens, of which none is the EOS or the BOS. Name others.")
    return Markers(*found)


def with_special(tokenizer: Tokenizer, ids: Iterable[int]) -> Tokenizer:
    """Make these added tokens special, where the tokenizer itself would find them in any text."""
    wanted, added = set(ids), orjson.loads(tokenizer.data)["added_tokens"]
    plain = {each["id"]: each["content"] for each in added if each["id"] in wanted and not each["special"]}
    return replace(tokenizer, markers=tuple(plain), special_spellings=(*tokenizer.special_spellings, *plain.values()))


def check_pieces_join(tokenizer: Tokenizer) -> None:
    from tokenmill.format.codec import TextCodec

    codec = TextCodec(tokenizer.data, (tokenizer.eos, tokenizer.bos))
    if codec.decode([id_ for piece in _PIECES for id_ in codec.encode(piece)]) != "".join(_PIECES):
        raise TokenmillError(
            f"fim cuts a text in three, and {tokenizer.name} adds or changes characters, so the pieces would not join "
            "up again. Take a byte-level tokenizer, or remove fim."
        )


@dataclass(frozen=True)
class SourceTools:
    """What a source's keys name besides its data."""

    map: UserCode | None = None
    scorer: UserCode | SideFile | None = None
    blocked: tuple[SideFile, ...] = ()
    markers: Markers | None = None

    @property
    def side_files(self) -> list[SideFile]:
        return [each for each in (self.scorer, *self.blocked) if isinstance(each, SideFile)]


def hashes_of(tools: SourceTools) -> dict[str, str]:
    """Return what a manifest records of them, under its own keys."""
    found = {
        "code": tools.map and tools.map.sha256,
        "scorer": tools.scorer.sha256 if isinstance(tools.scorer, UserCode) else tools.scorer and tools.scorer.hash,
        "blocked": " ".join(each.hash for each in tools.blocked),
    }
    return {key: value for key, value in found.items() if value}


def find_tools(
    loaded: LoadedRecipe, name: str, tokenizer: Tokenizer | None, cache: Location, allow_code: bool, moved: MovedInputs
) -> SourceTools:
    source = loaded.recipe.sources[name]

    def where(typed: str) -> Location:
        return moved(Location.of(typed, loaded.folder))

    code: UserCode | None = None
    scorer: UserCode | SideFile | None = None
    if source.map:
        code = replace(find_code("map", source.map.function, loaded, allow_code, moved), columns=(*source.map.columns,))
    if source.score and source.score.function:
        scorer = find_code("score", source.score.function, loaded, allow_code, moved)
    elif source.score and source.score.model:
        scorer = model_file(source.score.model, source.score.revision, where(source.score.model), cache)
    blocked = tuple(
        side_file(where(path), cache) for path in (source.block_domains.path if source.block_domains else ())
    )
    tools = SourceTools(
        code, scorer, blocked, find_markers(source.fim, tokenizer) if source.fim and tokenizer else None
    )
    named = {
        "code": f"map: {code and code.name}",
        "scorer": f"score: {scorer and scorer.name}",
        "blocked": "block_domains",
    }
    for key, found in hashes_of(tools).items():
        if loaded.pinned and loaded.pinned["sources"][name].get(key) != found:
            raise TokenmillError(f"{named[key]} has changed since the build. Put it back, or build from the recipe.")
    return tools
