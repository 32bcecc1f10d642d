"""Train on a build with Lightning."""

from collections.abc import Iterator, Mapping
from typing import Any

from lightning.pytorch import LightningDataModule

from tokenmill.errors import TokenmillError
from tokenmill.loader import Loader
from tokenmill.trainers import BuildOrBlend, HeldOut

__all__ = ["DataModule"]


class TrainedBatches:
    """A loader whose position is that of the last optimizer step, however far Lightning has read ahead."""

    def __init__(self, loader: Loader, trainer: Any) -> None:
        self.loader, self.trainer = loader, trainer
        self.whole_length = loader.remaining
        self.length = loader.remaining  # of this epoch, as Lightning counts it
        self._top = loader.state_dict()
        self._counts = trainer.fit_loop.epoch_loop.batch_progress
        self._began = self._counts.total.processed  # Lightning's count of batches when the loader was last put in place
        self._resumed_at = 0  # its count within the epoch of the checkpoint

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("an endless loader has no length")
        return self.length

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        self.seek()
        return iter(self.loader)

    def _trained(self) -> int:
        return max(self._counts.total.processed - self._began, 0)

    def seek(self) -> None:
        """Put the loader after the last batch that was trained, or at the top if that was the end."""
        # A model that asks for estimated_stepping_batches gets here before Lightning has restored its counts.
        resuming = self.trainer.fit_loop.restarting or self._counts.total.processed < self._began
        counted = self._resumed_at if resuming else 0
        self.loader.load_state_dict(self.loader.state_dict(batches=self._trained()))
        self._began += self._trained()
        if self.loader.remaining == 0:
            self.loader.load_state_dict(self._top)
            if counted >= self.loader.remaining:  # Lightning too starts again, if it is past that
                counted = 0
        self.length = None if self.loader.remaining is None else counted + self.loader.remaining

    def state_dict(self) -> dict[str, Any]:
        counts, epochs = self._counts, self.trainer.fit_loop.epoch_progress.current
        # A checkpoint holds no gradients, so the batches of an unfinished step are served again.
        unfinished = 0 if counts.is_last_batch else counts.current.processed % self.trainer.accumulate_grad_batches
        return {
            "loader": self.loader.state_dict(batches=max(self._trained() - unfinished, 0)),
            "total_batches": counts.total.processed,
            "epoch_batches": counts.current.processed,
            "epoch_ended": epochs.processed == epochs.ready,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state["loader"])
        if self.trainer.ckpt_path is not None:  # otherwise Lightning's counts do not go on from the state's
            self._began = state["total_batches"]
            same_epoch = not state["epoch_ended"] or self.trainer.max_steps != -1
            self._resumed_at = state["epoch_batches"] if same_epoch else 0
        self.seek()


class DataModule(LightningDataModule):  # type: ignore[misc]
    """Gives Lightning the batches of `Loader(build, batch_size=..., seq_len=..., **options)`, as tensors.

    Checkpoints hold the position in `train`. Each validation or test serves its split from the top.
    """

    def __init__(self, build: BuildOrBlend, *, batch_size: int, seq_len: int, **options: Any) -> None:
        super().__init__()
        if "split" in options:
            raise TokenmillError("a DataModule takes no split: it serves train, val and test.")
        self.build, self.batch_size = build, batch_size
        self._options = {"seq_len": seq_len, "device": "cpu", **options}
        self._train: TrainedBatches | None = None
        self._saved: dict[str, Any] = {}  # a state that waits for the loader to be made

    def _loader_options(self) -> dict[str, Any]:
        """Return the options with this process's data-parallel rank, which is known only once it has been started."""
        options = self._options | {"batch_size": self.batch_size}
        if self.trainer is None or {"group", "rank", "world_size"} & options.keys():
            return options
        replicas = self.trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        return options | {"rank": replicas["rank"], "world_size": replicas["num_replicas"]}

    def train_dataloader(self) -> Loader | TrainedBatches:
        if self.trainer is None:
            return Loader(self.build, **self._loader_options())
        if self._saved or self._train is None or self._train.trainer is not self.trainer:
            self._train = TrainedBatches(Loader(self.build, **self._loader_options()), self.trainer)
        if self._saved:
            self._train.load_state_dict(self._saved)
            self._saved = {}
        self._train.seek()
        if self._train.length != self._train.whole_length:  # Lightning would give every later epoch this length
            self.trainer.reload_dataloaders_every_n_epochs = 1
        return self._train

    def val_dataloader(self) -> HeldOut | list[HeldOut]:
        return HeldOut(self.build, "val", self._loader_options()) or []

    def test_dataloader(self) -> HeldOut:
        if not (batches := HeldOut(self.build, "test", self._loader_options())):
            raise TokenmillError(f'{self.build} has no "test" split. Hold one out in the recipe.')
        return batches

    def state_dict(self) -> dict[str, Any]:
        return self._saved or ({} if self._train is None else self._train.state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._train is None or self.trainer.train_dataloader is not self._train or self.trainer.state.fn != "fit":
            self._saved = state_dict
            return
        self._train.load_state_dict(state_dict)
        if self._train.length is None or self._train.length != self._train.whole_length:
            raise TokenmillError(
                "this strategy restores the checkpoint after the model has asked for estimated_stepping_batches, so "
                "Lightning has begun to read at the wrong place. Set max_steps, and use trainer.max_steps in its place."
            )

    def teardown(self, stage: str) -> None:
        self._saved = {}  # `validate` and `test` load a checkpoint's state too, and do not use it
