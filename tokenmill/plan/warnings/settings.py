"""Warnings on the recipe and its tokenizer."""

import json
from collections.abc import Iterator

from tokenmill.plan.plan import Plan
from tokenmill.plan.warnings.warning import Surprise, accepting
from tokenmill.recipe.curriculum import stage_name

#: Counts of up to this size were probably meant as weights or percentages.
LIKELY_WEIGHT = 100


def _tokenizer(plan: Plan) -> Iterator[Surprise]:
    tokenizer, choice = plan.tokenizer, plan.recipe.tokenizer
    plain = any(
        each.special_tokens != "parse" and not each.masked
        for each in map(plan.recipe.sources.__getitem__, plan.sources)
    )
    if plain and tokenizer.template_bos and choice.bos is None:
        bos = json.dumps(tokenizer.template_bos, ensure_ascii=False)
        yield Surprise(
            "bos",
            None,
            f"the model of {tokenizer.name} expects a BOS, {bos}, before each text, and the documents have none. "
            f"Under tokenizer, set bos: {bos}, or bos: false.",
        )
    if plain and tokenizer.base_separator and choice.eos is None:
        separator = json.dumps(tokenizer.base_separator, ensure_ascii=False)
        yield Surprise(
            "eos",
            None,
            f"the EOS of {tokenizer.name}, id {tokenizer.eos}, comes from its config and ends a chat's turns. Base "
            f"models separate documents with {separator}. "
            f"Under tokenizer, set eos: {separator}, or eos: {tokenizer.eos}.",
        )
    if plan.dtype == "uint32" and plan.recipe.dtype == "auto":
        yield Surprise(
            "uint32",
            None,
            "the tokens are uint32. nanoGPT, and other code that assumes uint16, would misread them without an error. "
            "If yours reads them, set dtype: uint32.",
        )


def of_settings(plan: Plan) -> Iterator[Surprise]:
    for name in plan.recipe.sources:
        if name not in plan.sources:
            yield accepting("unused-source", name, f'source "{name}" is in no stage, so it was not read.')
    yield from _tokenizer(plan)
    for index, stage in enumerate(plan.recipe.listed_stages):
        counts = {name: amount for name, amount in stage.mix.items() if amount}
        if len(counts) > 1 and all(isinstance(each, int) and each <= LIKELY_WEIGHT for each in counts.values()):
            asked = ", ".join(f"{name}: {amount}" for name, amount in counts.items())
            yield accepting(
                "counts",
                None,
                f'stage "{stage_name(stage, index)}" mixes {asked}. Those are counts of tokens. '
                "Shares end in %, and the stage's tokens gives their total.",
            )
