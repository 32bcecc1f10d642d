"""Serve as the dataset of torch's DataLoader: know its workers, and refuse wrappers that would lose data."""

import inspect
import json
import mmap
import sys
from typing import Any, NamedTuple

from tokenmill.errors import TokenmillError

MOST_WORKERS = 64
SLOT_BYTES = 64 << 10


class DataWorker(NamedTuple):
    number: int
    workers: int


def data_worker() -> DataWorker | None:
    """Return this DataLoader worker, or None outside one."""
    data = sys.modules.get("torch.utils.data")
    worker = data.get_worker_info() if data else None
    return DataWorker(worker.id, worker.num_workers) if worker else None


class WorkerBoard:
    """Memory that a loader shares with its copies in worker processes."""

    def __init__(self, shared: Any = None) -> None:
        self._shared = mmap.mmap(-1, 1 + MOST_WORKERS * SLOT_BYTES) if shared is None else shared

    @property
    def _bytes(self) -> memoryview:
        return memoryview(self._shared if isinstance(self._shared, mmap.mmap) else self._shared.numpy())

    @property
    def has_workers(self) -> bool:
        return self._bytes[0] == 1

    def note_workers(self) -> None:
        self._bytes[0] = 1

    def post(self, worker: DataWorker, position: Any) -> None:
        """torchdata gives each worker its own position back. Only the latest of them says where the run stands."""
        data = json.dumps(position).encode()
        if worker.workers > MOST_WORKERS or len(data) > SLOT_BYTES:
            raise TokenmillError(
                "this state is too large to resume in workers. Use num_workers=0: the loader reads ahead."
            )
        self._bytes[1 + worker.number * SLOT_BYTES :][:SLOT_BYTES] = data.ljust(SLOT_BYTES)

    def latest(self, worker: DataWorker) -> Any:
        slots = (self._bytes[1 + number * SLOT_BYTES :][:SLOT_BYTES].tobytes() for number in range(worker.workers))
        return max((json.loads(slot) for slot in slots if slot[0]), key=lambda position: position["dealt"])

    def __reduce__(self) -> tuple[Any, ...]:
        context, torch = sys.modules.get("multiprocessing.context"), sys.modules.get("torch")
        if not context or not torch or context.get_spawning_popen() is None:
            return WorkerBoard, ()
        if isinstance(self._shared, mmap.mmap):  # which only a fork inherits
            self._shared = torch.zeros(len(self._shared), dtype=torch.uint8, device="cpu").share_memory_()
        return WorkerBoard, (self._shared,)


def refuse_wrappers(world_size: int) -> None:
    """Raise if the caller is a library that would shard or shift the batches again. Only its stack can tell."""
    if "accelerate" not in sys.modules:
        return
    callers, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        callers.append(str(frame.f_globals.get("__name__")))
    if "accelerate.data_loader" not in callers:
        return
    is_dataset = next(name for name in callers if not name.startswith("tokenmill.")).startswith(
        ("torch.", "accelerate.")
    )
    if "transformers.trainer" in callers and (is_dataset or world_size > 1):
        raise TokenmillError(
            "a Loader is no dataset for Hugging Face's Trainer, which would shift and shard its batches again. "
            "Use tokenmill.trainers.huggingface.Trainer(model=..., args=..., build=..., seq_len=...)."
        )
    if world_size > 1:
        raise TokenmillError(
            "accelerate would shard these batches again, and most of the data would never be seen. "
            "Leave the loader out of accelerator.prepare, and iterate over it with device=accelerator.device."
        )
