"""Train a tiny GPT on a tokenmill build. Run it again, and it goes on from its checkpoint.

    tokenmill demo
    python examples/train.py tokenmill-demo/out
    torchrun --nproc-per-node 2 examples/train.py tokenmill-demo/out

It uses the GPUs if there are any. The processes may change between runs: the data goes on where it stopped.
Steps count from 0, as in `tokenmill trace --batch-size 4 --seq-len 64`.

    python examples/train.py out/mix --skip-steps 136-151 --mask-documents 47     # past a spike
    python examples/train.py out/web=0.7 out/code=0.3                             # a blend, whose weights may change
    python examples/train.py out/mix-2 --init-from run.safetensors --sample 40    # a build made `after` that run
"""

import argparse
import os
import re
import sys
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F

from tokenmill import TokenmillError
from tokenmill.loader import Loader, TokenStore, load_state, save_state

WARMUP_STEPS = 10
IGNORED = -100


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
    def __init__(self, vocab_size: int, seq_len: int, width: int, layers: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, width)
        self.positions = nn.Parameter(0.02 * torch.randn(seq_len, width))
        self.blocks = nn.Sequential(*(Block(width, heads=4) for _ in range(layers)), nn.LayerNorm(width))
        self.head = nn.Linear(width, vocab_size, bias=False)
        self.head.weight = self.tokens.weight
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.tokens(x) + self.positions[: x.shape[1]]))


def learning_rate(loader: Loader, peak: float) -> float:
    """Warm up, hold, then fall through the last stage. With a single stage, fall through the last fifth."""
    starts = list(loader.stage_steps.values())
    falling_steps = len(loader) - starts[-1] if len(starts) > 1 else len(loader) // 5
    steps_left = len(loader) - loader.step + 1
    return peak * min(1, loader.step / WARMUP_STEPS, steps_left / max(falling_steps, 1))


def losses(model: nn.Module, batch: tuple[Any, ...], sources: int) -> tuple[Tensor, Tensor]:
    """The summed loss here, and over all processes the sum and the count of targets by source.

    A mean would be NaN where y is -100 throughout: in a long prompt, a masked document or padding.
    """
    x, y, info = batch
    each = F.cross_entropy(model(x).flatten(0, 1), y.flatten(), reduction="none")
    source = info["source"]
    source = torch.cat([source[:, 1:], source[:, -1:]], dim=1).flatten()  # of y, which is x shifted by one
    totals = torch.zeros(2, sources, device=x.device)
    totals.index_add_(1, source, torch.stack([each.detach(), (y.flatten() != IGNORED).float()]))
    if dist.is_initialized():
        dist.all_reduce(totals)
    return each.sum(), totals


def described(totals: Tensor, sources: list[str]) -> str:
    sums, counts = totals.tolist()
    if not sum(counts):
        return "has nothing to train on"
    each = (f"{name} {loss / count:.3f}" for name, loss, count in zip(sources, sums, counts, strict=True) if count)
    return f"loss {sum(sums) / sum(counts):.3f}  ({', '.join(each)})"


@torch.no_grad()
def validation(model: nn.Module, build: str, shape: dict[str, Any], most: int = 10) -> str:
    try:
        loader = Loader(build, "val", drop_last=False, sources=True, **shape)
    except TokenmillError as error:
        return f"no validation loss: {error}"
    totals = [losses(model, batch, len(loader.sources))[1] for batch in islice(loader, most)]
    return f"validation {described(torch.stack(totals).sum(0), loader.sources)}"


@torch.no_grad()
def sample(model: GPT, build: str, prompt: str, tokens: int) -> str:
    """Draw from the likeliest few tokens, from the start of a document to its end."""
    with TokenStore(build) as store:
        ids = [store.eos if store.bos is None else store.bos, *store.encode(prompt)]
        for _ in range(tokens):
            context = torch.tensor([ids[-len(model.positions) :]], device=model.positions.device)
            likeliest = model(context)[0, -1].topk(min(20, store.vocab_size))
            ids.append(int(likeliest.indices[torch.multinomial(likeliest.values.softmax(-1), 1)]))
            if ids[-1] == store.eos:
                break
        return store.decode(ids[1:])


def train(args: argparse.Namespace, device: torch.device) -> None:
    first_rank, ranks = (dist.get_rank() == 0, dist.get_world_size()) if dist.is_initialized() else (True, 1)

    def say(message: str) -> None:
        if first_rank:
            print(message, flush=True)

    def save() -> None:
        if first_rank:
            save_state({name: part.state_dict() for name, part in parts.items()}, args.checkpoint)

    resuming = args.checkpoint.exists()
    state = load_state(args.checkpoint if resuming else args.init_from) if resuming or args.init_from else {}
    builds, shape = dict(args.builds), {"batch_size": args.batch_size, "seq_len": args.seq_len, "device": device}
    loader = Loader(
        builds if len(builds) > 1 else args.builds[0][0],
        order=args.order,
        epochs=args.epochs,
        sources=True,
        skip_steps=args.skip_steps,
        mask_documents={args.builds[0][0]: args.mask_documents},
        **shape,
    )
    assert loader.vocab_size is not None
    torch.manual_seed(0)
    model = GPT(loader.vocab_size, args.seq_len, args.width, args.layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    parts: dict[str, Any] = {"loader": loader, "model": model, "optimizer": optimizer}
    if resuming:
        loader.load_state_dict(state["loader"])
    if state:
        try:
            model.load_state_dict(state["model"])
        except RuntimeError:
            sys.exit("error: the checkpoint's model has another tokenizer, --seq-len, --width or --layers.")
        optimizer.load_state_dict(state["optimizer"])
        say(f"resumed from {args.checkpoint} at step {loader.step}" if resuming else f"weights from {args.init_from}")
    trained = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model

    stop = min(args.steps, len(loader))
    for batch in loader if loader.step < stop else ():
        step = loader.step - 1  # the number that `trace` and `skip_steps` give this batch
        loss, totals = losses(trained, batch, len(loader.sources))
        targets = totals[1].sum()
        optimizer.zero_grad()
        (loss * ranks / targets.clamp(min=1)).backward()  # the processes' gradients are averaged
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(loader, args.learning_rate)
        if targets:
            optimizer.step()
        if step % args.log_every == 0 or loader.step >= stop:
            stage = f"  stage {loader.stage}" if loader.stage else ""
            say(f"step {step}/{len(loader)}{stage}  {described(totals, loader.sources)}")
        if loader.step >= stop:
            break
        if loader.step % args.save_every == 0:
            save()
    save()

    for build in builds:
        say(f"{build}: " * (len(builds) > 1) + validation(model, build, shape))
    if args.sample and first_rank:
        say(f"sample: {sample(model, args.builds[0][0], args.prompt, args.sample)!r}")


def weighted(typed: str) -> tuple[str, float]:
    found = re.fullmatch(r"(.+)=(\d*\.?\d+)", typed)
    return (found[1], float(found[2])) if found and not os.path.exists(typed) else (typed, 1.0)


def numbers(typed: str) -> range:
    first, _, last = typed.partition("-")
    if not (span := range(int(first), int(last or first) + 1)):
        raise ValueError(typed)
    return span


def positive(typed: str) -> int:
    if int(typed) < 1:
        raise ValueError(typed)
    return int(typed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    several: dict[str, Any] = {"type": numbers, "nargs": "+", "action": "extend", "default": [], "metavar": "N[-LAST]"}
    add("builds", nargs="*", type=weighted, default=[("tokenmill-demo/out", 1.0)], metavar="BUILD[=WEIGHT]")
    add("--checkpoint", type=Path, default=Path("checkpoint.safetensors"), help="written, and resumed if it exists")
    add("--init-from", type=Path, help="start with this checkpoint's model and optimizer, at the data's step 0")
    add("--steps", type=int, default=60, help="stop before this step, or at the data's end")
    add("--skip-steps", help="steps not to train on", **several)
    add("--mask-documents", help="documents of the first build not to train on", **several)
    add("--save-every", type=positive, default=50, help="steps between checkpoints")
    add("--log-every", type=positive, default=10, help="steps between lines of the log")
    add("--order", help="the loader's. Default: curriculum, or the checkpoint's")
    add("--epochs", type=int, default=1)
    add("--batch-size", type=int, default=4, help="windows for each process")
    add("--seq-len", type=int, default=64)
    add("--width", type=int, default=64, choices=range(16, 1025, 16), metavar="WIDTH", help="a multiple of 16")
    add("--layers", type=positive, default=2)
    add("--learning-rate", type=float, default=3e-3)
    add("--sample", type=int, default=0, metavar="TOKENS", help="write this much text at the end")
    add("--prompt", default="", help="the text that the sample goes on from")
    add("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    args = parser.parse_args()
    if args.init_from and args.init_from.resolve() == args.checkpoint.resolve():
        parser.error("--init-from starts a new run, so give it a --checkpoint of its own")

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
