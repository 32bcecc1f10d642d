"""Hand host batches to the training loop: as NumPy arrays, or as tensors on a device."""

import sys
from collections.abc import Generator, Iterable
from threading import get_ident
from typing import Any

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.loader.batches import Batch, HostBatch, finish


def find_device(device: Any) -> Any:
    """Return the torch.device that `device` names, checked to exist. None stands for NumPy."""
    if device is None:
        return None
    try:
        import torch
    except ImportError:
        raise TokenmillError(
            f'device="{device}" needs torch. Install it, or leave device out for NumPy arrays.'
        ) from None
    advice = 'Pass device="cpu", or leave it out for NumPy arrays.'
    if isinstance(device, int):
        device = f"cuda:{device}"
    try:
        found = torch.device(device)
        if found.type != "cuda":
            torch.empty(0, device=found)
    except (RuntimeError, TypeError, AssertionError, ImportError):
        raise TokenmillError(f'device="{device}" is not a device of this machine. {advice}') from None
    if found.type == "cuda":
        if not (count := torch.cuda.device_count()):  # `is_available` would start CUDA, which no fork survives
            why = "finds no GPU" if torch.version.cuda or torch.version.hip else "was built without CUDA"
            raise TokenmillError(f'device="{device}" needs CUDA, and torch {torch.__version__} {why}. {advice}')
        if (found.index or 0) >= count:
            raise TokenmillError(f'device="{device}" does not exist: CUDA sees {count} GPUs, from cuda:0.')
    return found


class ChosenDevice:
    """A plain "cuda" means the current GPU. Each thread has its own, and that of a new thread is GPU 0."""

    def __init__(self, device: Any) -> None:
        self._device, self._thread = device, get_ident()
        self._index: int | None = None
        self.note()

    def _current(self) -> int | None:
        """Return the current GPU, or None when there is no choice to make."""
        if self._device is None or self._device.type != "cuda" or self._device.index is not None:
            return None
        cuda = sys.modules["torch"].cuda
        return cuda.current_device() if cuda.is_initialized() and cuda.device_count() > 1 else None

    def note(self) -> None:
        """Remember the choice of the thread that made the loader."""
        if get_ident() == self._thread:
            self._index = self._current()

    def here(self) -> Any:
        """Return the GPU that this thread chose, or else the one that the loader's maker did."""
        self.note()
        index = self._current() or self._index
        return self._device if index is None else sys.modules["torch"].device("cuda", index)


def deliver(batches: Iterable[HostBatch], device: Any, int32: bool) -> Generator[Batch, None, None]:
    if device is not None and device.type == "cuda":
        from tokenmill.loader.cuda import SideStream, through_ring

        yield from through_ring(batches, SideStream(device), int32)
        return
    wide = np.int32 if int32 else np.int64
    for batch in batches:
        made = finish(batch.arrays, batch.max_seqlen, lambda array: array.astype(wide), np.putmask)
        yield made if device is None else tuple(_tensors(part, device) for part in made)


def _tensors(part: Any, device: Any) -> Any:
    import torch

    if isinstance(part, dict):
        return {name: _tensors(value, device) for name, value in part.items()}
    return torch.from_numpy(part).to(device) if isinstance(part, np.ndarray) else part
