"""What a token store's manifest says, for its reader and its export."""

TOKENSTORE_FORMAT = "vimeml_sentence_tokens_v1"
TOKENSTORE_FIELDS = {
    "status": "complete",
    "format": TOKENSTORE_FORMAT,
    "token_dtype": "uint16_le",
    "offset_dtype": "uint64_le",
    "offset_unit": "tokens",
}
