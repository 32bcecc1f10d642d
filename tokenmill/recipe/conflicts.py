"""Mistakes that lie between keys, each of which is valid alone."""

from collections.abc import Iterator, Sequence
from fractions import Fraction

from tokenmill.errors import suggest
from tokenmill.recipe.amounts import ALL, ends_of, is_share, percent, share_of
from tokenmill.recipe.curriculum import stage_name
from tokenmill.recipe.model import Input, Recipe, Stage


def conflicts(recipe: Recipe) -> list[str]:
    return [*_sources(recipe), *_undecided(recipe), *_stages(recipe), *_holdouts(recipe)]


def _input(given: Input, label: str) -> Iterator[str]:
    if bool(given.hub) == bool(given.path):
        yield f"{label} needs either hub (a dataset's name) or path (files), and not both."
    elif given.hub and given.format:
        yield f"{label}: a hub dataset's format comes from the Hub. Remove format."
    elif given.path and (given.config or given.revision):
        yield f"{label}: config and revision apply to a hub dataset, not to a path. Remove them."
    if bool(given.prompt) != bool(given.completion):
        yield f"{label} needs both prompt and completion, or neither."
    elif len(kinds := [key for key in ("text", "messages", "prompt") if getattr(given, key)]) > 1:
        yield f"{label} has both {kinds[0]} and {kinds[1]}. Keep one, or make two sources."


def _sources(recipe: Recipe) -> Iterator[str]:
    if not recipe.sources:
        yield "sources is empty. Add one, as in web: {path: data/}."
    for name, source in recipe.sources.items():
        yield from _input(source, f'source "{name}"')
        if source.max_length is not None and source.min_length > source.max_length:
            yield f'source "{name}": min_length is above max_length, so no document can pass.'
        if source.train_on != "assistant" and not source.messages:
            yield f'source "{name}": train_on applies to conversations. Set messages, or remove it.'
        if source.masked and source.special_tokens == "parse":
            yield f'source "{name}": what a message or a prompt spells stays text. Remove special_tokens.'
        if recipe.listed_stages and source.tokens is not None:
            yield f'source "{name}": with a list of stages, budgets stand in each mix. Remove its tokens.'
    for index, evaluation in enumerate(recipe.decontaminate):
        yield from _input(evaluation, f"decontaminate[{index}]")


def _undecided(recipe: Recipe) -> Iterator[str]:
    """Name the keys that have no default, since only the user knows how the build will be trained on."""
    if len(recipe.sources) > 1 and recipe.shuffle and not recipe.stages:
        yield (
            f"there are {len(recipe.sources)} sources and no stages. Add stages: mixed to train on them together, "
            "or stages: in_order to train on one after another."
        )
    masked = [name for name, source in recipe.sources.items() if source.masked]
    if masked and recipe.packing is None:
        yield (
            f'source "{masked[0]}" has loss masks, so the recipe needs packing. Add packing: {{best_fit: 2048}}, with '
            "your seq_len, to keep each reply in one row with its prompt. Or add packing: concatenate to lay "
            "documents end to end, where a training window may start in the middle of one."
        )


def _stages(recipe: Recipe) -> Iterator[str]:
    names: set[str] = set()
    spent: set[str] = set()
    for index, stage in enumerate(recipe.listed_stages):
        name = stage_name(stage, index)
        if name in names:
            yield f'two stages are called "{name}". Rename one.'
        names.add(name)
        for source, amount in stage.mix.items():
            if source not in recipe.sources:
                yield f'stage "{name}" mixes "{source}", which is not a source. {suggest(source, recipe.sources)}'
            if amount and source in spent:
                yield f'stage "{name}" mixes "{source}", but an earlier stage takes all of it. Give that a count.'
            if amount == ALL:
                spent.add(source)
        if problem := _mix(stage):
            yield f'stage "{name}": {problem}'


def _rounded(shares: Sequence[Fraction], total: Fraction) -> bool:
    """Whether they miss 100% only as thirds written 33.3% do. They are then taken in proportion."""
    digits = max((len(percent(share)[:-1].partition(".")[2]) for share in shares), default=0)
    equal = len(set(shares)) == 1
    return (digits > 0 or equal) and abs(total - 1) < Fraction(len(shares), 200 * 10**digits)


def _mix(stage: Stage) -> str | None:
    amounts = [amount for amount in stage.mix.values() if amount]
    if not amounts:
        return "its mix is empty. Give a source some tokens."
    if any(map(is_share, amounts)):
        if not all(map(is_share, amounts)):
            return "its mix has both shares and counts. Use one kind."
        first, last = zip(*map(ends_of, amounts), strict=True)
        for shares, when in ((first, " at its start"), (last, " at its end")):
            if (total := sum(shares, Fraction(0))) != 1 and not _rounded([each for each in shares if each], total):
                return f"its shares add up to {percent(total)}{when if first != last else ''}, not 100%."
        return None if stage.tokens else "a mix of shares needs the stage's tokens, as in tokens: 100M."
    counted = sum(amount for amount in amounts if isinstance(amount, int))
    if stage.tokens is not None and (ALL in amounts or counted != stage.tokens):
        return (
            f"its counts add up to {counted:,}, not its {stage.tokens:,} tokens. "
            "Remove tokens, or write shares such as 30%."
        )
    return None


def _holdouts(recipe: Recipe) -> Iterator[str]:
    own = {f'source "{name}": validation_split': each.validation_split for name, each in recipe.sources.items()}
    for key, asked in ({"validation": recipe.validation, "test": recipe.test} | own).items():
        if asked and recipe.carries_splits:
            carrier = "splits_from" if recipe.splits_from else "after"
            yield f"{key} cannot stand with {carrier}, which brings val and test and holds out no more. Remove it."
    for key, amount in (("validation", recipe.validation), ("test", recipe.test)):
        for source in amount if isinstance(amount, dict) else ():
            if source not in recipe.sources:
                yield f'{key} names "{source}", which is not a source. {suggest(source, recipe.sources)}'
    if (held := share_of(recipe.validation) + share_of(recipe.test)) >= 1:
        yield f"validation and test add up to {percent(held)}, which leaves nothing to train on."
