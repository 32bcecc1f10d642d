"""The reasons for which a manifest counts a row as dropped, in the order in which a row meets them."""

#: Those of `mixing/rules`, which judge a document that has been encoded.
BY_RULES = {
    "empty": "no text",
    "too_short": "below min_length",
    "too_long": "above max_length",
    "language": "in another language, or in none",
    **{name: f"fails a threshold of {name}" for name in ("gopher", "repetition", "fineweb")},
    "held_out": "its text is in another split",
    "contaminated": "shares words with an evaluation set",
    "no_score": "no number for order_by",
    "duplicate": "an earlier document has its text",
    "near_duplicate": "an earlier document has most of its text",
    "served": "an earlier run was served it",
}
MEANINGS = {
    "bad_row": "could not be read",
    "repeated_header": "a table's header again",
    "where": "left out by the source's where",
    "map": "the source's map function returned None",
    "no_reply": "a conversation with no reply to train on",
    **BY_RULES,
    "unused": "read, but past the budget",
}
