"""Why a document is dropped. The first rule that applies gives the reason, so their order fixes the counts.

A row that gives no document at all (`bad_row`, `where`, or no text) never reaches a part. Its receipt counts it.
"""

from tokenmill.mixing.rules.contamination import CONTAMINATED
from tokenmill.mixing.rules.duplicates import DUPLICATE
from tokenmill.mixing.rules.held_out import HELD_OUT
from tokenmill.mixing.rules.lengths import EMPTY, TOO_LONG, TOO_SHORT
from tokenmill.mixing.rules.score import NO_SCORE

RULES = (
    EMPTY,
    TOO_SHORT,
    TOO_LONG,
    HELD_OUT,
    CONTAMINATED,
    NO_SCORE,
    DUPLICATE,  # last, since only a document that is otherwise kept may claim a text
)
