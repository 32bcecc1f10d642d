"""Why a document is dropped. The first rule that applies gives the reason, so their order fixes the counts.

A row that gives no document at all (`bad_row`, `where`, `map`, `no_reply`, or no text) never reaches a part.
Its receipt counts it.
"""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from tokenmill.digest import salt
from tokenmill.filters.decontaminate import CONTAMINATED
from tokenmill.filters.dedup import DUPLICATE, NEAR_DUPLICATE
from tokenmill.filters.language import LANGUAGE
from tokenmill.filters.lengths import EMPTY, TOO_LONG, TOO_SHORT
from tokenmill.filters.quality import QUALITY
from tokenmill.filters.rule import Candidates, Claims
from tokenmill.filters.score import LOW_SCORE, NO_SCORE, TIMES, ranked
from tokenmill.filters.splits import HELD_OUT, SERVED, GroupColumn
from tokenmill.parts.columns import AnyColumn, NamedColumns
from tokenmill.plan.plan import Plan
from tokenmill.recipe.model import Source
from tokenmill.tables.hashing import scramble
from tokenmill.tables.records import Destination

RULES = (
    EMPTY,
    TOO_SHORT,
    TOO_LONG,
    LANGUAGE,
    *QUALITY,
    LOW_SCORE,
    HELD_OUT,
    CONTAMINATED,
    NO_SCORE,
    DUPLICATE,  # late, since only a document that is otherwise kept may claim a text
    NEAR_DUPLICATE,
    SERVED,  # and a served one claims its text too
)


#: What each outcome is called in the manifest.
OUTCOMES = (*Destination.__members__, *(rule.reason for rule in RULES))
#: The reasons for which a row is never encoded.
BEFORE_ENCODING = {
    "bad_row": "could not be read",
    "repeated_header": "a table's header again",
    "not_a_page": "a crawl's own record, such as a request",
    "http_status": "a redirect or an error",
    "undecodable": "a body that is not packed as its headers say",
    "not_text": "neither HTML nor plain text",
    "where": "left out by the source's where",
    "blocked_domain": "listed in block_domains",
    "page_limit": "a page that is too large or too deeply nested",
    "no_main_text": "a page with no main text",
    "map": "the source's map function returned None",
    "no_reply": "a conversation with no reply to train on",
}
MEANINGS = BEFORE_ENCODING | {rule.reason: rule.meaning for rule in RULES} | {"unused": "read, but past the budget"}


def columns_for(plan: Plan, source: str, own_validation: bool = False) -> tuple[AnyColumn, ...]:
    """Return the columns that the rules need beside the source's parts, or beside its own validation split's."""
    rules = (rule for rule in RULES if not (own_validation and rule.training_only))
    columns = [each for rule in rules if (each := rule.column(plan, source))]
    columns += [GroupColumn(field)] if (field := plan.recipe.sources[source].split_by) else []
    return tuple({each.name: each for each in columns}.values())


@dataclass(frozen=True)
class DocumentFilter:
    source: Source
    specials: int
    val_share: Fraction = Fraction(0)
    test_share: Fraction = Fraction(0)
    seed: int = 0

    @staticmethod
    def of(plan: Plan, source: str, *, own_validation: bool = False) -> "DocumentFilter":
        """Make the filter for a source. No share is taken from a dataset's own validation split."""
        val, test = (Fraction(0) if own_validation else plan.curriculum.share(split) for split in ("val", "test"))
        return DocumentFilter(plan.recipe.sources[source], plan.tokenizer.specials, val, test, plan.recipe.seed)

    def judge(self, columns: NamedColumns, asked: Destination, claims: Claims | None) -> tuple[np.ndarray, np.ndarray]:
        """Return each document's outcome, and whether it counts for what was `asked`: those held out do not."""
        columns, outcomes = ranked(self.source, columns, None), np.zeros(len(columns["length"]), np.uint8)
        if self.val_share or self.test_share:
            # The shares grow from opposite ends, so that changing one leaves the other's texts alone.
            luck = scramble(columns.get(GroupColumn.name, columns["origin"]), salt("split", self.seed))
            outcomes[luck < int(self.val_share * 2**64)] = Destination.val
            outcomes[~luck < int(self.test_share * 2**64)] = Destination.test
        unshared = outcomes == Destination.train
        if asked != Destination.train:
            outcomes[unshared] = asked
        candidates = Candidates(self.source, self.specials, columns, outcomes, claims)
        for outcome, rule in enumerate(RULES, len(Destination)):
            if (dropped := rule.drops(candidates)) is not None:
                outcomes[dropped & candidates.kept] = outcome
        return outcomes, unshared & candidates.kept

    def usable(self, columns: NamedColumns) -> int:
        """Count the training tokens that the rules leave, as far as these columns and this source alone can tell."""
        columns = ranked(self.source, columns, None)
        tokens = columns["length"] * columns[TIMES].astype(np.int64) if TIMES in columns else columns["length"]
        return int(tokens.sum(where=self.judge(columns, Destination.train, None)[1], dtype=np.int64))
