"""Warnings on the recipe and its tokenizer."""

from collections.abc import Iterator

from tokenmill.plan.plan import Plan
from tokenmill.plan.warnings.warning import BuildWarning, stop
from tokenmill.recipe.curriculum import stage_name

#: Counts of up to this size were probably meant as weights or percentages.
LIKELY_WEIGHT = 100


def _tokenizer(plan: Plan) -> Iterator[BuildWarning]:
    tokenizer, has_plain_text = plan.tokenizer, plan.recipe.has_plain_text
    if has_plain_text and tokenizer.ends_turns:
        yield stop(
            "eos",
            None,
            f"the EOS in the config of {tokenizer.name}, id {tokenizer.eos}, ends a chat's turns, and no other token "
            "is known to end plain documents. Under tokenizer, set eos to the one that its base model uses.",
        )
    if plan.dtype == "uint32" and plan.recipe.dtype == "auto":
        yield BuildWarning(
            "uint32",
            None,
            "the tokens are uint32. nanoGPT, and other code that assumes uint16, would misread them without an error. "
            "If yours reads them, set dtype: uint32.",
        )


def of_settings(plan: Plan) -> Iterator[BuildWarning]:
    for name in plan.recipe.sources:
        if name not in plan.sources:
            yield BuildWarning("unused-source", name, "it is in no stage, so it was not read.")
    yield from _tokenizer(plan)
    for index, stage in enumerate(plan.recipe.listed_stages):
        counts = {name: amount for name, amount in stage.mix.items() if amount}
        if len(counts) > 1 and all(isinstance(each, int) and each <= LIKELY_WEIGHT for each in counts.values()):
            asked = ", ".join(f"{name}: {amount}" for name, amount in counts.items())
            yield stop(
                "counts",
                None,
                f'stage "{stage_name(stage, index)}" mixes {asked}. Those are counts of tokens. '
                "Shares end in %, and the stage's tokens gives their total.",
            )
