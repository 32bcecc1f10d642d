"""The ids and masks of `apply_chat_template`. `transformers` imports only beside `tokenizers` 0.2x."""

import random

import pytest

from tests.chat import templates
from tests.chat.templates import turns


@pytest.mark.parametrize("name", ["CHATML", "TRIMMING", "MARKED", "NEXT_ROLE_CLOSES", "DROPS_REASONING", "TOOLS"])
def test_the_ids_are_the_same_and_so_is_a_marked_templates_mask(chat, smol, name):
    peer = pytest.importorskip("transformers").PreTrainedTokenizerFast(tokenizer_file=smol)
    chance, texts = random.Random(0), ["Yes.", " é 水 ", "\n\nso\n", "😀", "assistant", "1 + 1"]
    rows = [turns(*chance.choices(texts, k=chance.randint(2, 6))) for _ in range(50)]
    built, template = chat(getattr(templates, name), rows), getattr(templates, name)
    theirs = peer.apply_chat_template(rows, chat_template=template, return_assistant_tokens_mask=name == "MARKED")
    assert built.ids == [[*ids, 0] for ids in theirs["input_ids"]]
    if name == "MARKED":
        assert built.masks == [[*map(bool, mask), False] for mask in theirs["assistant_masks"]]
