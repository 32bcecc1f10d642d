"""What a tokenizer.json lets `verify` conclude from token ids."""

import json
from collections.abc import Iterator
from typing import Any


def is_reserved(tokenizer_json: bytes, token_id: int) -> bool:
    """Whether no text can encode to this id. A recipe's EOS may be an ordinary token, like a line feed."""
    settings = json.loads(tokenizer_json)
    model = settings["model"]
    return token_id != model.get("unk_id") and any(
        token["id"] == token_id and token["content"] != model.get("unk_token")
        for token in settings.get("added_tokens") or []
    )


def is_lossless(tokenizer_json: bytes) -> bool:
    """Whether different texts are sure to get different tokens. What is not recognised counts as lossy."""
    settings = json.loads(tokenizer_json)
    model, steps = settings["model"], list(_steps(settings.get("pre_tokenizer"), "pretokenizers"))
    if (
        model.get("type", "BPE" if "merges" in model else None) != "BPE"
        or any(_steps(settings.get("normalizer"), "normalizers"))
        or not all(map(_keeps_text, steps))
        or any(
            not token["special"] and (token["lstrip"] or token["rstrip"])
            for token in settings.get("added_tokens") or []
        )
    ):
        return False
    # BPE drops a byte that its vocabulary lacks, or makes it the unknown token.
    in_utf8 = {*range(0xF5)} - {0xC0, 0xC1}
    if any(step["type"] == "ByteLevel" for step in steps):
        hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
        return all(chr(256 + hidden.index(b) if b in hidden else b) in model["vocab"] for b in in_utf8)
    return bool(model.get("byte_fallback")) and all(f"<0x{b:02X}>" in model["vocab"] for b in in_utf8)


def _steps(step: dict[str, Any] | None, key: str) -> Iterator[dict[str, Any]]:
    if step and step["type"] == "Sequence":
        for inner in step[key]:
            yield from _steps(inner, key)
    elif step:
        yield step


def _keeps_text(step: dict[str, Any]) -> bool:
    if step["type"] == "ByteLevel":
        return not step.get("add_prefix_space")
    return step["type"] in ("Digits", "Split", "Punctuation") and step.get("behavior") != "Removed"
