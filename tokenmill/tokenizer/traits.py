"""What a tokenizer's model expects, and what the tokenizer cannot spell, from its JSON alone."""

import re
from collections.abc import Collection
from typing import Any

from tokenmill.tokenizer.config import TokenizerConfig
from tokenmill.tokenizer.locate import TokenizerFiles

_SEPARATORS = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>", "<|eos|>")
END_OF_TURN = re.compile(r"im_end|eot|turn|<\|end\|>", re.IGNORECASE)
_UTF8_BYTES = [byte for byte in range(0xF5) if byte not in (0xC0, 0xC1)]


def byte_characters() -> list[str]:
    """The character by which a byte-level vocabulary spells each byte."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    others = [byte for byte in range(256) if byte not in printable]
    return [chr(byte if byte in printable else 256 + others.index(byte)) for byte in range(256)]


def _steps(component: dict[str, Any] | None) -> list[dict[str, Any]]:
    if not component or component.get("type") != "Sequence":
        return [component] if component else []
    inner = component.get("processors") or component.get("pretokenizers") or component.get("normalizers") or []
    return [step for each in inner for step in _steps(each)]


def template_bos(definition: dict[str, Any], config: TokenizerConfig, ids: dict[str, int]) -> str | None:
    for step in _steps(definition.get("post_processor")):
        if step.get("type") in ("BertProcessing", "RobertaProcessing"):
            return step["cls"][0]
        if first := (step.get("single") or [{}])[0].get("SpecialToken"):
            return next((token for token in step["special_tokens"][first["id"]]["tokens"] if token in ids), None)
    bos = config.named("bos")
    return bos if config.settings.get("add_bos_token") and bos in ids else None


def base_separator(files: TokenizerFiles, config: TokenizerConfig, specials: Collection[str]) -> str | None:
    """What base models put between documents, if the config's EOS is rather its chat template's end of turn."""
    eos, separator = config.named("eos"), next((token for token in _SEPARATORS if token in specials), None)
    if not eos or not separator or eos in _SEPARATORS:
        return None
    if END_OF_TURN.search(eos):
        return separator
    template = str(config.settings.get("chat_template") or "")
    template = template or (files.beside("chat_template.jinja") or b"").decode(errors="replace")
    return separator if eos in template or "eos_token" in template else None


def is_byte_level(definition: dict[str, Any]) -> bool:
    steps = _steps(definition.get("pre_tokenizer")) + _steps(definition.get("normalizer"))
    return any(step.get("type") == "ByteLevel" for step in steps)


def _has_every_byte(definition: dict[str, Any], ids: dict[str, int]) -> bool:
    if is_byte_level(definition):
        characters = byte_characters()
        return all(characters[byte] in ids for byte in _UTF8_BYTES)
    return bool(definition["model"].get("byte_fallback")) and all(f"<0x{byte:02X}>" in ids for byte in _UTF8_BYTES)


def unknown_id(definition: dict[str, Any], ids: dict[str, int]) -> int | None:
    model = definition["model"]
    return model.get("unk_id") if isinstance(model["vocab"], list) else ids.get(model.get("unk_token"))


def loses_text(definition: dict[str, Any], ids: dict[str, int]) -> bool:
    """Only BPE skips what it cannot spell. The other models refuse it."""
    is_bpe = "merges" in definition["model"]
    return is_bpe and unknown_id(definition, ids) is None and not _has_every_byte(definition, ids)


def adds_and_changes_nothing(definition: dict[str, Any], ids: dict[str, int]) -> bool:
    """Whether a text's tokens spell its own bytes, in order, with at most some left out."""
    steps, model = _steps(definition.get("pre_tokenizer")), definition["model"]
    return (
        not definition.get("normalizer")
        and [step.get("type") for step in steps].count("ByteLevel") == 1
        and all(step.get("type") in ("ByteLevel", "Split", "Digits") for step in steps)
        and not any(step.get("add_prefix_space", step["type"] == "ByteLevel") for step in steps)
        and "merges" in model
        and unknown_id(definition, ids) is None
        and not any(model.get(key) for key in ("byte_fallback", "continuing_subword_prefix", "end_of_word_suffix"))
    )
