"""A chat build beside `apply_chat_template` with masks under `datasets.map`, on the same cores.

    python benchmarks/chat.py FILE... --peer DIR [--rounds 1] [--turn 600]

The files are Parquet, and their text is cut into turns. DIR holds `transformers` and `tokenizers` 0.23:
pip install --target DIR transformers 'tokenizers==0.23.*'. The peer is given the template with generation marks, which
it needs, and tokenmill the one without. They must agree on the count of tokens, and of trained tokens.
"""

import argparse
import random
import re
import sys
from functools import partial
from pathlib import Path

import orjson
from huggingface_hub import hf_hub_download
from measure import GPT2, Bench, Run, in_turns, print_table, require_equal, scratch, timed
from scale import texts_of

SMOL_CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TURN = "{{ m.content }}<|im_end|>"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n" + _TURN + "\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MARKED = TEMPLATE.replace(
    _TURN + "\n",
    "{% if m.role == 'assistant' %}{% generation %}" + _TURN + "{% endgeneration %}{% else %}" + _TURN + "{% endif %}"
    "{{ '\\n' }}",
)
_PEER = """
import json, os, sys, datasets, pyarrow.compute as pc, transformers
file, path, template, cache = sys.argv[1:]
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=path)
def encode(batch):
    made = tokenizer.apply_chat_template(batch["messages"], chat_template=template, return_assistant_tokens_mask=True)
    return {"ids": made["input_ids"], "mask": made["assistant_masks"]}
rows = datasets.load_dataset("json", data_files=file, split="train", cache_dir=cache)
masks = rows.map(encode, batched=True, num_proc=os.cpu_count(), remove_columns=["messages"]).data["mask"]
flat = pc.list_flatten(masks)
print(json.dumps({"tokens": len(flat) + len(masks), "trained": pc.sum(flat).as_py()}))
"""


def write_chats(files: list[str], to: Path, turn: int) -> None:
    """Of one to four exchanges. A turn has up to twice `turn` characters, and a prompt a third of that."""
    chance = random.Random(0)
    with to.open("wb") as sink:
        for text in (text for file in files for text in texts_of(file).to_pylist()):
            text, at = re.sub(r"<(?=\||\w+>)", "< ", text), 0  # the peer would turn a spelled marker into that token
            while at < len(text):
                messages = []
                for role in ("user", "assistant") * chance.randint(1, 4):
                    end = at + chance.randint(20, 2 * turn // (3 if role == "user" else 1))
                    messages.append({"role": role, "content": text[at:end].strip() or "Yes."})
                    at = end
                sink.write(orjson.dumps({"messages": messages}) + b"\n")


def with_markers(folder: Path) -> str:
    """GPT-2's tokenizer, which the accelerator takes, with ChatML's two markers."""
    definition = orjson.loads(Path(hf_hub_download(GPT2, "tokenizer.json")).read_bytes())
    (eos,) = definition["added_tokens"]
    for id_, marker in enumerate(("<|im_start|>", "<|im_end|>"), eos["id"] + 1):
        definition["added_tokens"].append(eos | {"id": id_, "content": marker})
    (file := folder / "tokenizer.json").write_bytes(orjson.dumps(definition))
    return str(file)


def compare(bench: Bench, label: str, tokenizer: str, given: argparse.Namespace) -> None:
    chats, template = str(bench.folder / "chats.jsonl"), bench.folder / "chat.jinja"
    template.write_text(TEMPLATE)

    def peer() -> Run:
        bench.clear("datasets")
        command = [sys.executable, "-c", _PEER, chats, tokenizer, MARKED, bench.folder / "datasets"]
        return timed(command, {"PYTHONPATH": given.peer})

    keys = {"path": tokenizer, "eos": "<|endoftext|>", "chat_template": str(template)}
    ours = partial(
        bench.build,
        {"path": chats, "messages": "messages"},
        "--direct",
        tokenizer=keys,
        validation=0,
        packing="concatenate",
    )
    runs = in_turns({"datasets.map": peer, label: ours}, given.rounds)
    train = bench.manifest()["splits"]["train"]
    for count in ("tokens", "trained"):
        require_equal(f"counts of {count}", {"peer": runs["datasets.map"].printed[count], "tokenmill": train[count]})
    print_table(runs, {label: "datasets.map"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--peer", required=True, metavar="DIR")
    parser.add_argument("--turn", type=int, default=600, help="a reply's mean length, in characters")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--scratch")
    given = parser.parse_args()
    with scratch(given.scratch) as bench:
        write_chats(given.files, bench.folder / "chats.jsonl", given.turn)
        compare(bench, "GPT-2", with_markers(bench.folder), given)
        compare(bench, "SmolLM2", hf_hub_download(SMOL_CHAT, "tokenizer.json"), given)


if __name__ == "__main__":
    main()
