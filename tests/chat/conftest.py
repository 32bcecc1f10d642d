from itertools import groupby

import pytest

from tests.support.project import library_decoder
from tokenmill.loader import TokenStore

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def smol():
    from huggingface_hub import hf_hub_download

    hf_hub_download(SMOL, "tokenizer_config.json")
    return hf_hub_download(SMOL, "tokenizer.json")


@pytest.fixture
def chat(project, smol):
    """Builds conversations. The build gains `ids`, `masks`, and `shown`: each text, with ⟦ ⟧ around what is trained."""

    def build(template, rows, tokenizer=None, **source):
        tokenizer = {"path": smol, "eos": "<|endoftext|>"} | (tokenizer or {})
        if template:
            tokenizer["chat_template"] = project.write("chat.jinja", template)
        file = project.write("chat.jsonl", [row if isinstance(row, dict) else {"messages": row} for row in rows])
        keys = {} if "prompt" in source else {"messages": "messages"}
        built = project.build({"chat": {"path": file, **keys, **source}}, tokenizer=tokenizer)
        store, decode = TokenStore(built.folder), library_decoder(tokenizer["path"])
        built.ids = [each.tolist() for each in built.documents()]
        built.masks = [store.mask(n).tolist() for n in range(len(built.ids))]
        built.shown = [
            "".join(
                ("⟦{}⟧" if trained else "{}").format(decode([id_ for id_, _ in run]))
                for trained, run in groupby(zip(*each, strict=True), lambda pair: pair[1])
            )
            for each in zip(built.ids, built.masks, strict=True)
        ]
        return built

    return build
