"""Deal the sequence of windows out to steps and ranks. No I/O."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.loader.batches.reading import NO_WINDOW
from tokenmill.loader.windows.order import WindowOrder
from tokenmill.storage.pinned.folder import Array

_PLANNED_WINDOWS = 1 << 14  # the order is computed this far ahead, to spread NumPy's overhead


@dataclass(frozen=True)
class Schedule:
    order: WindowOrder
    epochs: int | None
    drop_last: bool
    batch_size: int
    rank: int | None
    world_size: int
    resumed_at: int  # windows; under another batch size this need not be a whole number of steps

    @cached_property
    def global_batch(self) -> int:
        return self.batch_size * self.world_size

    @cached_property
    def windows(self) -> int | None:
        """In the whole run."""
        return None if self.epochs is None else self.epochs * self.order.windows

    @cached_property
    def _offset(self) -> int:
        return 0 if self.resumed_at == self.windows else self.resumed_at % self.global_batch

    @cached_property
    def first_step(self) -> int:
        return (self.steps or 0) if self.resumed_at == self.windows else self.step_of(self.resumed_at)

    @cached_property
    def steps(self) -> int | None:
        if self.windows is None:
            return None
        whole, rest = divmod(self.windows - self._offset, self.global_batch)
        return whole + (rest > 0 and not self.drop_last)

    def step_of(self, window: int) -> int:
        """The step that holds the window at this place in the sequence."""
        return max(window - self._offset, 0) // self.global_batch

    def windows_after(self, batches: int) -> int:
        """The windows that all ranks have had, this many steps after the start or the resumption."""
        windows = self.resumed_at + batches * self.global_batch
        return windows if self.windows is None else min(windows, self.windows)

    def starts(self, steps: Array) -> Array:
        """This rank's windows at each step, as [steps, batch_size] first tokens."""
        if self.rank is None:
            raise TokenmillError(
                f"the world size is {self.world_size}, and nothing tells this process's rank. "
                "Pass rank=, set RANK, or start torch.distributed before the first batch."
            )
        mine = self._offset + self.rank * self.batch_size + np.arange(self.batch_size)
        counts = steps[:, None] * self.global_batch + mine
        starts = self.order.starts(counts.reshape(-1)).reshape(counts.shape)
        return starts if self.windows is None else np.where(counts < self.windows, starts, NO_WINDOW)

    def groups(self, first: int, stride: int, most: int) -> Iterator[Array]:
        """The starts of every `stride`-th step from `first`, in groups that grow from one step to `most`."""
        planned, size = max(_PLANNED_WINDOWS // self.batch_size, most) * stride, 1
        for low in count(first, planned):
            high = low + planned if self.steps is None else min(low + planned, self.steps)
            if high <= low:
                return
            starts = self.starts(np.arange(low, high, stride))
            while len(starts):
                yield starts[:size]
                starts, size = starts[size:], min(2 * size, most)
