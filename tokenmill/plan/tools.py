"""Find what a source's keys name besides its data: functions, a model, lists of domains, and markers."""

from dataclasses import replace

from tokenmill.errors import TokenmillError
from tokenmill.plan.markers import find_markers
from tokenmill.plan.modules import UserCode, find_code
from tokenmill.plan.pinned import MovedInputs
from tokenmill.plan.plan import SourceTools
from tokenmill.plan.side_files import SideFile, model_file, side_file
from tokenmill.recipe.load import LoadedRecipe
from tokenmill.storage.location import Location
from tokenmill.tokenizer.resolve import Tokenizer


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
