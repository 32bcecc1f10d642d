"""Why a document is dropped. The first rule that applies gives the reason, so their order fixes the counts.

A row that gives no document at all (`bad_row`, `where`, `map`, `no_reply`, or no text) never reaches a part.
Its receipt counts it.
"""

from tokenmill.mixing.rules.cleaning import LANGUAGE, QUALITY
from tokenmill.mixing.rules.contamination import CONTAMINATED
from tokenmill.mixing.rules.duplicates import DUPLICATE, NEAR_DUPLICATE
from tokenmill.mixing.rules.held_out import HELD_OUT
from tokenmill.mixing.rules.lengths import EMPTY, TOO_LONG, TOO_SHORT
from tokenmill.mixing.rules.score import NO_SCORE
from tokenmill.mixing.rules.served import SERVED

RULES = (
    EMPTY,
    TOO_SHORT,
    TOO_LONG,
    LANGUAGE,
    *QUALITY,
    HELD_OUT,
    CONTAMINATED,
    NO_SCORE,
    DUPLICATE,  # late, since only a document that is otherwise kept may claim a text
    NEAR_DUPLICATE,
    SERVED,  # and a served one claims its text too
)
