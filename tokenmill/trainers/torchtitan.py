"""Train on a build with torchtitan."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torchtitan.components.data import TokenizedTrainingMicrobatch
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.models.deepseek_v3.mtp import get_mtp_token_counts

from tokenmill.errors import TokenmillError
from tokenmill.loader import Loader
from tokenmill.loader.batches import IGNORE
from tokenmill.trainers import BuildOrBlend, HeldOut

__all__ = ["DataLoader"]


class DataLoader(BaseDataLoader):  # type: ignore[misc]
    """Serves microbatches of windows laid end to end, with attention and targets kept within documents."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):  # type: ignore[misc]
        path: BuildOrBlend
        """A build's folder or URL, or a dict of builds and their weights."""
        split: str = "train"
        repeat: bool = False
        """Whether training goes on for epoch after epoch. A held-out split is served once."""
        loader: dict[str, Any] = field(default_factory=dict)
        """Further options of `tokenmill.loader.Loader`."""

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        max_context_length: int,
        num_tokens_per_microbatch: int,
        **_: Any,
    ) -> None:
        batch_size, rest = divmod(num_tokens_per_microbatch, max_context_length)
        if rest:
            raise TokenmillError(
                f"a microbatch of {num_tokens_per_microbatch:,} tokens is no whole number of windows. Make "
                f"num_tokens_per_microbatch_per_dp_rank a multiple of max_context_length, {max_context_length:,}."
            )
        self.max_num_documents, self._mtp_layers = config.max_num_documents, config.num_mtp_layers
        options: dict[str, Any] = {"batch_size": batch_size, "seq_len": max_context_length, "isolate": True}
        options |= {"rank": dp_rank, "world_size": dp_world_size}
        if taken := sorted(config.loader.keys() & {*options, "group", "device", "int32"}):
            raise TokenmillError(f'loader= cannot have "{taken[0]}": torchtitan sets it.')
        options = {"epochs": None if config.repeat else 1} | config.loader | options
        self._batches: Loader | HeldOut
        if config.split == "train":
            self._batches = Loader(config.path, **options)
        else:
            self._batches = HeldOut(config.path, config.split, options)

    def __iter__(self) -> Iterator[TokenizedTrainingMicrobatch]:
        return (self._microbatch(*batch) for batch in self._batches)

    def _microbatch(self, x: np.ndarray, y: np.ndarray, info: dict[str, Any]) -> TokenizedTrainingMicrobatch:
        padding = np.zeros(x.shape, bool)
        for row in np.flatnonzero(info["lengths"] < x.shape[1]):
            padding[row, info["lengths"][row] :] = True
        if self.max_num_documents is not None:
            documents = np.count_nonzero(~padding.reshape(-1)[info["cu_seqlens"][:-1]])
            if documents > self.max_num_documents:
                raise TokenmillError(
                    f"a microbatch holds {documents} documents, and max_num_documents is {self.max_num_documents}. "
                    "Raise it, and resume."
                )
        ids, labels, positions, padding_mask = (
            torch.from_numpy(array.reshape(-1)) for array in (x, y, info["position_ids"], padding)
        )
        if self._mtp_layers:
            targets, routed = get_mtp_token_counts(
                target_mask=labels != IGNORE,
                positions=positions,
                padding_mask=padding_mask,
                num_mtp_layers=self._mtp_layers,
            )
        else:
            targets = torch.from_numpy(np.array(np.count_nonzero(y != IGNORE)))
            routed = torch.from_numpy(info["lengths"].sum(dtype=np.int64, keepdims=True))
        return TokenizedTrainingMicrobatch(
            input=ids,
            labels=labels,
            positions=positions,
            padding_mask=padding_mask,
            loss_token_counts=targets,
            routing_token_counts=routed,
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the position as one string, since `torch.distributed.checkpoint` loads only the keys it expects."""
        return {"loader": json.dumps(self._batches.state_dict())} if isinstance(self._batches, Loader) else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if isinstance(self._batches, Loader):
            self._batches.load_state_dict(json.loads(state_dict["loader"]))
