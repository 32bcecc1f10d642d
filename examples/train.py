"""Train a tiny GPT on a tokenmill build. Run it again, and it goes on from its checkpoint.

    tokenmill demo
    python examples/train.py tokenmill-demo/out
    torchrun --nproc-per-node 2 examples/train.py tokenmill-demo/out

It uses the GPUs if there are any. The processes may change between runs: the data goes on where it stopped.
"""

import argparse
import os
import sys
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F

from tokenmill import TokenmillError
from tokenmill.loader import Loader, load_state, save_state

WARMUP_STEPS = 10


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.queries_keys_values = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        projected = self.queries_keys_values(hidden).unflatten(-1, (3, self.heads, -1))
        queries, keys, values = projected.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        hidden = hidden + self.merge(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


class GPT(nn.Module):
    def __init__(self, vocab_size: int, seq_len: int, width: int = 64, layers: int = 2) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, width)
        self.positions = nn.Parameter(0.02 * torch.randn(seq_len, width))
        self.blocks = nn.Sequential(*(Block(width, heads=4) for _ in range(layers)), nn.LayerNorm(width))
        self.head = nn.Linear(width, vocab_size, bias=False)
        self.head.weight = self.tokens.weight
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.tokens(x) + self.positions))


def learning_rate(loader: Loader, peak: float) -> float:
    """Warm up, hold, then fall through the last stage. With a single stage, fall through the last fifth."""
    starts = list(loader.stage_steps.values())
    falling_steps = len(loader) - starts[-1] if len(starts) > 1 else len(loader) // 5
    steps_left = len(loader) - loader.step + 1
    return peak * min(1, loader.step / WARMUP_STEPS, steps_left / max(falling_steps, 1))


@torch.no_grad()
def validation_loss(model: nn.Module, batches: Loader, most: int) -> float:
    total = torch.zeros(2, device=next(model.parameters()).device)
    for x, y in islice(batches, most):  # y is -100 on padding, so count the targets
        total[0] += F.cross_entropy(model(x).flatten(0, 1), y.flatten(), reduction="sum")
        total[1] += (y != -100).sum()
    if dist.is_initialized():
        dist.all_reduce(total)
    return (total[0] / total[1]).item()


def train(args: argparse.Namespace, device: torch.device) -> None:
    first_rank = not dist.is_initialized() or dist.get_rank() == 0

    def say(message: str) -> None:
        if first_rank:
            print(message, flush=True)

    shape = {"batch_size": args.batch_size, "seq_len": args.seq_len, "device": device}
    loader = Loader(args.build, "train", epochs=args.epochs, **shape)
    assert loader.vocab_size is not None
    torch.manual_seed(0)
    model = GPT(loader.vocab_size, args.seq_len).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    parts: dict[str, Any] = {"loader": loader, "model": model, "optimizer": optimizer}
    if args.checkpoint.exists():
        state = load_state(args.checkpoint)
        for name, part in parts.items():
            part.load_state_dict(state[name])
        say(f"resumed from {args.checkpoint} at step {loader.step}")
    trained = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model

    last_step = min(args.steps, len(loader))
    for x, y in islice(loader, max(last_step - loader.step, 0)):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(loader, args.learning_rate)
        loss = F.cross_entropy(trained(x).flatten(0, 1), y.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if loader.step % 10 == 0 or loader.step in (1, last_step):
            say(f"step {loader.step}/{len(loader)}  stage {loader.stage}  loss {loss.item():.3f}")
        if first_rank and (loader.step % args.save_every == 0 or loader.step == last_step):
            save_state({name: part.state_dict() for name, part in parts.items()}, args.checkpoint)

    try:
        validation = Loader(args.build, "val", order="shuffled", drop_last=False, **shape)
    except TokenmillError as error:
        say(f"no validation loss: {error}")
    else:
        say(f"validation loss {validation_loss(model, validation, most=10):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("build", nargs="?", default="tokenmill-demo/out", help="a build's folder or URL")
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.safetensors"))
    parser.add_argument("--steps", type=int, default=60, help="stop at this step, or at the data's end")
    parser.add_argument("--save-every", type=int, default=50, help="steps between checkpoints")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=4, help="windows for each process")
    parser.add_argument("--seq-len", type=int, default=64)
    parser.add_argument("--learning-rate", type=float, default=3e-3)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    args = parser.parse_args()

    device = torch.device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    on_gpu = device.type == "cuda" and torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if on_gpu else "gloo")
    try:
        train(args, device)
    except TokenmillError as error:
        sys.exit(f"error: {error}")
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


if __name__ == "__main__":
    main()
