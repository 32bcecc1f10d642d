"""Train on a build with Hugging Face's Trainer, or with a subclass of it such as TRL's SFTTrainer."""

import copy
import inspect
import logging
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from accelerate.utils import send_to_device
from torch.nn.functional import cross_entropy
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import get_last_checkpoint, unwrap_peft_model
from transformers.utils import is_datasets_available
from transformers.utils.generic import is_flash_attention_requested

from tokenmill.errors import TokenmillError
from tokenmill.loader import Loader
from tokenmill.loader.batches import IGNORE
from tokenmill.trainers import BuildOrBlend, HeldOut

__all__ = ["FromBuild", "Trainer"]

log = logging.getLogger("tokenmill")

#: Arguments and settings that would be ignored, and what to do in their place.
_REFUSED = {
    "train_dataset": "The build is the data",
    "data_collator": "The build's batches are made already",
    "formatting_func": "Use `map` or a chat template in the recipe",
    "assistant_only_loss": "The recipe's `train_on` decides what is trained",
    "completion_only_loss": "The recipe's `prompt` and `completion` decide what is trained",
    "split_batches": "Give each process its share as per_device_train_batch_size",
    "batch_eval_metrics": "Shrink the logits with preprocess_logits_for_metrics",
}
#: Options of the loader that the Trainer sets.
_SET_HERE = ("batch_size", "seq_len", "split", "device", "int32", "boundaries", "sources")


@dataclass(frozen=True)
class ModelInputs:
    """Turns the loader's batches into a causal language model's arguments.

    It is no DataLoader and never goes through `accelerator.prepare`, which would shard it again and read ahead.
    """

    batches: Loader | HeldOut
    shift_labels: bool  # whether the loss takes targets that are shifted already
    flash: bool  # flash attention keeps documents apart only in a batch of one row
    epochs: int

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self._inputs(*batch) for batch in self.batches)

    def _inputs(self, x: np.ndarray, y: np.ndarray, info: Mapping[str, Any] = {}) -> dict[str, Any]:
        labels = np.empty_like(y)  # transformers expects them beside their inputs, and shifts them itself
        labels.reshape(-1)[1:] = y.reshape(-1)[:-1]
        labels[:, 0] = IGNORE
        arrays = {"input_ids": x, "labels": labels}
        if self.shift_labels:
            arrays["shift_labels"] = y  # with each window's last target, for which `labels` has no room
        arrays |= {name: info[name] for name in ("position_ids", "source") if name in info}
        inputs: dict[str, Any] = {name: torch.from_numpy(array) for name, array in arrays.items()}
        if "position_ids" not in info:
            return inputs
        if self.flash:
            inputs = {name: tensor.view(1, -1) for name, tensor in inputs.items()}
            inputs["cu_seq_lens_q"] = inputs["cu_seq_lens_k"] = torch.from_numpy(info["cu_seqlens"].copy())
            inputs["max_length_q"] = inputs["max_length_k"] = info["max_seqlen"]
        inputs["use_cache"] = False  # with a cache, models attend across documents
        return inputs


class LoaderPosition(transformers.TrainerCallback):  # type: ignore[misc]
    """Keeps the loader's state in the Trainer's own, and tells the Trainer where the loader's epochs end."""

    def on_step_end(self, args: Any, state: Any, control: Any, train_dataloader: ModelInputs, **_: Any) -> None:
        loader = train_dataloader.batches
        assert isinstance(loader, Loader)
        before = state.stateful_callbacks.get(type(self).__name__, {}).get("epoch", 0)
        if loader.remaining is not None:
            state.epoch = train_dataloader.epochs * loader.step / len(loader)
        state.stateful_callbacks[type(self).__name__] = {"loader": loader.state_dict(), "epoch": state.epoch}
        if int(state.epoch) > int(before) and state.global_step < state.max_steps:  # the Trainer ends the last one
            control.should_log |= args.logging_strategy == "epoch"
            control.should_evaluate |= args.eval_strategy == "epoch" and args.eval_delay <= state.epoch
            control.should_save |= args.save_strategy == "epoch"


def _epochs(args: Any, options: Mapping[str, Any]) -> float | None:
    """Return the passes to train. The Trainer's default of 3 counts as not given: a recipe has its own repeats."""
    given = args.num_train_epochs is not transformers.TrainingArguments.num_train_epochs
    if given and options.get("epochs", args.num_train_epochs) != args.num_train_epochs:
        raise TokenmillError(
            f"num_train_epochs is {args.num_train_epochs}, and the loader's epochs is {options['epochs']}. Give one."
        )
    return args.num_train_epochs if given else options.get("epochs", 1)


def _refuse_what_would_be_ignored(given: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    args = given.get("args")
    settings = {**vars(args), **vars(args.accelerator_config), **given} if args else given
    faults = [
        f"{name} cannot be used with build=. {advice}."
        for name, advice in _REFUSED.items()
        if settings.get(name) is not None and settings[name] is not False
    ]
    if settings.get("train_sampling_strategy", "random") != "random":
        faults.append('train_sampling_strategy cannot be used with build=. Pass loader={"order": ...}.')
    faults += [f'loader= cannot have "{name}": the Trainer sets it.' for name in _SET_HERE if name in options]
    if faults:
        raise TokenmillError("\n".join(faults))


def _placeholder() -> Any:
    """Return a dataset for the checks in a trainer's constructor. TRL takes none but those of `datasets`."""
    if not is_datasets_available():
        return [{"input_ids": [0, 0]}]
    import datasets

    return datasets.Dataset.from_dict({"input_ids": [[0, 0]]})


class FromBuild(transformers.Trainer):  # type: ignore[misc]
    """Feeds a Trainer from a build. List it first: `class MyTrainer(FromBuild, SFTTrainer)`.

    Args:
        build: a build's folder or URL, or a dict of builds and their weights.
        seq_len: the tokens in each row of a batch.
        loader: further options of `tokenmill.loader.Loader`, such as {"order": "stages"}.
    """

    def __init__(
        self, *positional: Any, build: BuildOrBlend, seq_len: int, loader: Mapping[str, Any] | None = None, **named: Any
    ) -> None:
        self._build, self._options = build, {**(loader or {}), "seq_len": seq_len}
        given = dict(zip(inspect.signature(super().__init__).parameters, positional, strict=False)) | named
        _refuse_what_would_be_ignored(given, loader or {})
        own_evaluation = given.get("eval_dataset") is not None
        given["train_dataset"] = _placeholder()
        given["eval_dataset"] = given["eval_dataset"] if own_evaluation else _placeholder()
        super().__init__(**given)
        self.train_dataset = None
        if not own_evaluation:
            self.eval_dataset: Any = "val"
        if self.get_sp_size() > 1:
            raise TokenmillError("sp_size cannot be used with build=, since DeepSpeed deals out batches. Use cp_size.")

        self._saved: Mapping[str, Any] | None = None  # the loader's state in the checkpoint that is being resumed
        self._steps_done = 0
        self._sums: torch.Tensor | None = None  # in an evaluation: each source's loss and targets
        self._passes = _epochs(self.args, self._options)
        self._options["epochs"] = self._passes and math.ceil(self._passes)
        self._options["isolate"] = self._can_isolate()
        if self.args.data_seed is not None:
            self._options.setdefault("seed", self.args.data_seed)
        self.callback_handler.callbacks.insert(0, LoaderPosition())  # first, so that the others see its epoch
        if not own_evaluation and self.args.eval_strategy != "no":
            self.get_eval_dataloader()  # fails now, and not at the first evaluation, if there is no val

    def _can_isolate(self) -> bool:
        """Tell whether attention and targets are to be kept within documents."""
        model = unwrap_peft_model(self.accelerator.unwrap_model(self.model, keep_torch_compile=False))
        obstacle = None
        if self.get_cp_size() > 1:
            obstacle = "context parallelism takes no attention mask"
        elif "position_ids" not in inspect.signature(model.forward).parameters:
            obstacle = f"{type(model).__name__} takes no position_ids"
        asked = self._options.get("isolate")
        if obstacle and asked:
            raise TokenmillError(f'documents cannot be kept apart, since {obstacle}. Pass loader={{"isolate": False}}.')
        if obstacle and asked is None:
            log.warning("%s, so a document sees those before it in its window.", obstacle)
        return not obstacle and asked is not False

    def _loader_options(self) -> dict[str, Any]:
        if {"group", "rank", "world_size"} & self._options.keys():
            return self._options
        sharers = self.get_tp_size() * self.get_cp_size()  # neighbouring ranks, which work on one batch
        return self._options | {
            "rank": self.args.process_index // sharers,
            "world_size": self.args.world_size // sharers,
        }

    def _inputs(self, batches: Loader | HeldOut, *, shift_labels: bool) -> ModelInputs:
        config = getattr(self.model, "config", None)
        flash = isinstance(config, transformers.PreTrainedConfig) and is_flash_attention_requested(config)
        return ModelInputs(batches, shift_labels, flash, self._options["epochs"] or 1)

    def train(self, resume_from_checkpoint: Any = None, *positional: Any, **named: Any) -> Any:
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)
        self._saved, self._steps_done = None, 0
        if checkpoint:
            state = transformers.TrainerState.load_from_json(os.path.join(checkpoint, TRAINER_STATE_NAME))
            self._saved = state.stateful_callbacks.get(LoaderPosition.__name__, {}).get("loader")
            self._steps_done = state.global_step
            if self._saved is None and not self.args.ignore_data_skip:
                raise TokenmillError(
                    f"{checkpoint} was not trained from a build, so it has no position in one. "
                    "To go on from the build's first window, set ignore_data_skip=True."
                )
        return super().train(resume_from_checkpoint, *positional, **named)

    def get_train_dataloader(self) -> ModelInputs:
        args = self.args
        ranks = args.world_size // (self.get_tp_size() * self.get_cp_size())
        batch_size = self.get_total_train_batch_size(args) // (ranks * args.gradient_accumulation_steps)
        loader = Loader(self._build, batch_size=batch_size, **self._loader_options())
        if self._saved is not None:
            loader.load_state_dict(self._saved)
        # These two losses are given `labels` alone, and the Trainer must count the same targets.
        own_loss = self.label_smoother is None and self.compute_loss_func is None
        return self._inputs(loader, shift_labels=own_loss and self.model_accepts_loss_kwargs)

    def set_initial_training_values(self, args: Any, dataloader: ModelInputs) -> tuple[Any, ...]:
        """Make the whole run one epoch of the Trainer's, which ends with the data or at max_steps."""
        assert isinstance(dataloader.batches, Loader)
        bounded = copy.copy(args)  # the caller's may go on to another trainer
        bounded.max_steps = self._last_step(dataloader.batches)
        _, *values = super().set_initial_training_values(bounded, dataloader)
        return 1, *values

    def _last_step(self, loader: Loader) -> int:
        max_steps = self.args.max_steps
        if loader.remaining is None or self._passes is None:
            if max_steps <= 0:
                raise TokenmillError('an endless loader (epochs=None or order="random") needs max_steps.')
            return max_steps
        unwanted = int(len(loader) * (1 - self._passes / math.ceil(self._passes)))
        batches = max(loader.remaining - unwanted, 0)
        last = self._steps_done + math.ceil(batches / self.args.gradient_accumulation_steps)
        if max_steps > last:
            raise TokenmillError(
                f"max_steps is {max_steps:,}, and the data ends at step {last:,}. "
                'Leave max_steps out, or repeat the data with loader={"epochs": None}.'
            )
        return max_steps if max_steps > 0 else last

    def get_resumed_dataloader(self, dataloader: ModelInputs, num_batches: int) -> ModelInputs:
        return dataloader  # it stands at the checkpoint already

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        split = self.eval_dataset if eval_dataset is None else eval_dataset
        if not isinstance(split, str) or (isinstance(self.eval_dataset, dict) and split in self.eval_dataset):
            return super().get_eval_dataloader(eval_dataset)
        options = self._loader_options() | {"batch_size": self.args.eval_batch_size, "sources": True}
        if not (batches := HeldOut(self._build, split, options)):
            raise TokenmillError(
                f'{self._build} has no "{split}" split. Hold one out in the recipe, or do not evaluate.'
            )
        return self._inputs(batches, shift_labels=True)

    def evaluation_loop(self, dataloader: Any, *positional: Any, metric_key_prefix: str = "eval", **named: Any) -> Any:
        """Report the loss as a mean over tokens, and for each source. The Trainer's own is a mean over batches."""
        if not isinstance(dataloader, ModelInputs):
            return super().evaluation_loop(dataloader, *positional, metric_key_prefix=metric_key_prefix, **named)
        sources = dataloader.batches.sources
        self._sums = torch.zeros(2, len(sources), dtype=torch.float64)
        output = super().evaluation_loop(dataloader, *positional, metric_key_prefix=metric_key_prefix, **named)
        # Ranks that share a batch add it to both sums alike.
        losses, targets = self.accelerator.reduce(self._sums.float().to(self.args.device), "sum")
        output.metrics[f"{metric_key_prefix}_loss"] = (losses.sum() / targets.sum()).item()
        for source, loss, count in zip(sources, losses.tolist(), targets.tolist(), strict=True):
            if count:
                output.metrics[f"{metric_key_prefix}_{source}_loss"] = loss / count
        return output

    def prediction_step(self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None) -> Any:
        if "source" not in inputs or self._sums is None:
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys=ignore_keys)
        inputs = send_to_device(dict(inputs), self.args.device)
        sources, labels, targets = (inputs.pop(name) for name in ("source", "labels", "shift_labels"))
        with torch.no_grad(), self.compute_loss_context_manager():
            logits = model(**inputs)["logits"]
        trained = targets != IGNORE
        losses = cross_entropy(logits[trained].float(), targets[trained].to(logits.device), reduction="none").cpu()
        self._sums.index_add_(1, sources[trained].cpu(), torch.stack([losses, torch.ones_like(losses)]).double())
        return (None, None, None) if prediction_loss_only else (None, logits, labels)


class Trainer(FromBuild):
    """`transformers.Trainer` with `build=` and `seq_len=` in place of datasets."""
