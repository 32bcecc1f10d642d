"""Batches to a GPU: a ring of pinned buffers, one copy a batch on a side stream, widening on the device.

`SideStream` holds every CUDA call. The rest is plain torch, and is tested without a GPU too.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import numpy as np
import torch

from tokenmill.loader.batches import Batch, HostBatch, finish

COPIES_AHEAD = 2
RING_BUFFERS = 4
_ALIGNMENT = 16
# Few kernels take unsigned types, so the ids travel as signed ones and are masked when widened.
_TRAVELS_AS = {"uint16": torch.int16, "uint32": torch.int32}


class SideStream:
    def __init__(self, device: torch.device) -> None:
        index = torch.cuda.current_device() if device.index is None else device.index
        self._device = torch.device("cuda", index)
        self._stream = torch.cuda.Stream(self._device)

    def pinned(self, size: int) -> torch.Tensor:
        with torch.cuda.device(self._device):
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def copy(self, pinned: torch.Tensor) -> tuple[torch.Tensor, Any]:
        """Start a copy into new device memory. The event fires when `pinned` is free again."""
        # Alone, the stream's context would ask the current GPU for its stream, and so open GPU 0 on every rank.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            return pinned.to(self._device, non_blocking=True), self._stream.record_event()

    def claim(self, copied: torch.Tensor, event: Any) -> None:
        """Make the training stream wait for the copy, and keep its memory until that stream is done."""
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(event)
        copied.record_stream(stream)


@dataclass
class _Buffer:
    pinned: torch.Tensor | None = None
    event: Any = None  # of the last copy out of it


@dataclass(frozen=True)
class _Copy:
    batch: HostBatch
    offsets: list[int]
    data: torch.Tensor
    event: Any


def _send(batch: HostBatch, buffer: _Buffer, side: SideStream) -> _Copy:
    offsets, size = [], 0
    for array in batch.arrays.values():
        offsets.append(size)
        size += array.nbytes + -array.nbytes % _ALIGNMENT
    if buffer.event is not None:
        buffer.event.synchronize()
    if buffer.pinned is None or len(buffer.pinned) < size:
        buffer.pinned = side.pinned(1 << (size - 1).bit_length())  # cu_seqlens varies in length
    host = buffer.pinned.numpy()
    for array, offset in zip(batch.arrays.values(), offsets, strict=True):
        host[offset : offset + array.nbytes] = array.reshape(-1).view(np.uint8)
    data, buffer.event = side.copy(buffer.pinned[:size])
    return _Copy(batch, offsets, data, buffer.event)


def _receive(copy: _Copy, side: SideStream, wide: torch.dtype) -> Batch:
    def widen(narrow: torch.Tensor) -> torch.Tensor:
        widened = narrow.to(wide, copy=True, memory_format=torch.contiguous_format)
        if narrow.dtype != wide:
            widened &= (1 << 8 * narrow.element_size()) - 1
        return widened

    side.claim(copy.data, copy.event)
    tensors = {}
    for (name, array), offset in zip(copy.batch.arrays.items(), copy.offsets, strict=True):
        dtype = _TRAVELS_AS.get(array.dtype.name) or getattr(torch, array.dtype.name)
        tensors[name] = copy.data[offset : offset + array.nbytes].view(dtype).view(array.shape)
    return finish(tensors, copy.batch.max_seqlen, widen, torch.Tensor.masked_fill_)


def through_ring(batches: Iterable[HostBatch], side: SideStream, int32: bool) -> Iterator[Batch]:
    """Copy batches to the GPU. Only the pinned buffers are reused. Every yielded tensor is new memory."""
    wide = torch.int32 if int32 else torch.int64
    under_way: deque[_Copy] = deque()
    for batch, buffer in zip(batches, cycle([_Buffer() for _ in range(RING_BUFFERS)]), strict=False):
        under_way.append(_send(batch, buffer, side))
        if len(under_way) > COPIES_AHEAD:
            yield _receive(under_way.popleft(), side, wide)
    while under_way:
        yield _receive(under_way.popleft(), side, wide)
