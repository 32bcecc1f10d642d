"""The built-in trainer: a small GPT that reads a build once, and scores each source in bits for each byte.

It is run as any `--train` command is: python -m tokenmill.tuning.gpt [--width N] [--layers N]
"""

import argparse
import json
import math
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tokenmill.format.files import open_build
from tokenmill.loader import Loader

WIDTH, LAYERS, HEAD_WIDTH = 64, 2, 32
SEQ_LEN, BATCH_TOKENS = 64, 1024
#: With one rate for all, or with the head tied to the embeddings, so short a run leaves its first plateau at a random
#: step, and that drowns the effect of the mix. A wider model takes smaller rates for its head and blocks.
EMBEDDING_RATE, HEAD_RATE, BLOCK_RATE = 0.2, 0.013, 0.002


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.projection = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        for last in (self.merge, self.mlp[-1]):
            nn.init.zeros_(last.get_parameter("weight"))

    def forward(self, hidden: Tensor) -> Tensor:
        heads = self.projection(hidden).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(heads[0], heads[1], heads[2], is_causal=True)
        hidden = hidden + self.merge(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


class SmallGpt(nn.Module):
    def __init__(self, vocab_size: int, seq_len: int, width: int, layers: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.randn(vocab_size, width))
        self.positions = nn.Parameter(torch.zeros(seq_len, width))
        self.head = nn.Parameter(torch.zeros(vocab_size, width))
        self.blocks = nn.Sequential(*(_Block(width) for _ in range(layers)), nn.LayerNorm(width))

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the summed loss of the targets that are trained."""
        hidden = self.blocks(functional.embedding(x, self.tokens) + self.positions)
        return functional.cross_entropy(hidden.flatten(0, 1) @ self.head.T, y.flatten(), reduction="sum")


def train_and_score(build: str, seed: int, width: int = WIDTH, layers: int = LAYERS) -> dict[str, float]:
    """Return each source's bits for each byte of its validation. Of ready-made ids, the tokens count instead."""
    with open_build(build) as files:
        manifest = files.manifest
    torch.manual_seed(seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    seq_len = manifest["packing"]["row_tokens"] if manifest["packing"] else SEQ_LEN
    shape: dict[str, Any] = {"batch_size": max(BATCH_TOKENS // seq_len, 1), "seq_len": seq_len, "device": device}
    model = SmallGpt(manifest["vocab_size"], seq_len, width, layers).to(device)
    groups = [
        {"params": [model.tokens, model.positions], "peak": EMBEDDING_RATE},
        {"params": [model.head], "peak": HEAD_RATE * WIDTH / width},
        {"params": model.blocks.parameters(), "peak": BLOCK_RATE * WIDTH / width},
    ]
    optimizer = torch.optim.Adam(groups, betas=(0.8, 0.95), fused=True)
    with Loader(build, seed=seed, **shape) as loader:
        for step, (x, y) in enumerate(loader):
            done = (step + 0.5) / len(loader)
            for group in optimizer.param_groups:
                group["lr"] = group["peak"] * min(done / 0.05, 1, (1 - done) / 0.5)
            (model(x, y) / y.numel()).backward()
            optimizer.step()
            optimizer.zero_grad()
    scores = {}
    for span in (span for span in manifest["splits"]["val"]["spans"] if span["documents"]):
        with torch.no_grad(), Loader(build, "val", source=span["name"], drop_last=False, **shape) as loader:
            bits = sum(model(x, y).item() for x, y in loader) / math.log(2)
        scores[span["name"]] = bits / (span.get("text_bytes") or span["end"] - span["start"] - span["padding"])
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=WIDTH, help=f"a multiple of {HEAD_WIDTH}")
    parser.add_argument("--layers", type=int, default=LAYERS)
    scores = train_and_score(
        os.environ["TOKENMILL_BUILD"], int(os.environ["TOKENMILL_SEED"]), **vars(parser.parse_args())
    )
    Path(os.environ["TOKENMILL_RESULT"]).write_text(json.dumps(scores))


if __name__ == "__main__":
    main()
