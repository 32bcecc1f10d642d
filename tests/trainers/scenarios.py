"""Real trainers on real builds. Each scenario runs on however many processes there are.

torchrun --nproc-per-node 2 -m tests.trainers.scenarios FOLDER
"""

import os
import sys
from itertools import islice
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
import trl
from accelerate import Accelerator
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from tokenmill import TokenmillError
from tokenmill.loader import Loader, TokenStore
from tokenmill.trainers.huggingface import FromBuild, Trainer
from tokenmill.trainers.lightning import DataModule

ROW = 64


class SFTTrainer(FromBuild, trl.SFTTrainer):
    pass


def from_every_rank(values):
    if not dist.is_initialized():
        return list(values)
    dist.all_gather_object(gathered := [None] * dist.get_world_size(), values)
    return [value for own in gathered for value in own]


def world_size():
    return int(os.environ.get("WORLD_SIZE", 1))


def windows(build, count=None, **keys):
    batches = Loader(build, batch_size=1, seq_len=ROW, world_size=1, **keys)
    return [x[0].tolist() for x, _ in islice(batches, count)]


def llama():
    """It notes the rows that it is trained on."""
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=257, initializer_range=0.5, **shape))
    seen = []
    model.model.embed_tokens.register_forward_hook(lambda layer, ids, _: seen.extend(ids[0].tolist() * layer.training))
    return model, seen


def hugging_face(folder, name, build, kind=Trainer, loader=None, **keys):
    model, seen = llama()
    defaults = {"use_cpu": True, "per_device_train_batch_size": 2, "report_to": [], "disable_tqdm": True}
    defaults |= {"save_strategy": "no", "ddp_find_unused_parameters": False, "bf16": False}
    more, config = {}, transformers.TrainingArguments
    if kind is SFTTrainer:
        path = str(folder / "chat/tokenizer.json")
        more = {
            "processing_class": transformers.PreTrainedTokenizerFast(tokenizer_file=path, eos_token="<|endoftext|>")
        }
        config, defaults = trl.SFTConfig, defaults | {"gradient_checkpointing": False}
    args = config(str(folder / f"{name}-{world_size()}"), **defaults | keys)
    return kind(model=model, args=args, build=build, seq_len=ROW, loader=loader, **more), seen


def trainer_trains_each_window_once_and_resumes_exactly(folder):
    for name, build in (("one", folder / "text"), ("blend", {folder / "text": 1, folder / "chat": 1})):
        keys = {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 3}
        unbroken, seen = hugging_face(folder, name, build, **keys)
        unbroken.train()
        expected = windows(build)
        assert sorted(from_every_rank(seen)) == sorted(expected[: len(expected) - len(expected) % (2 * world_size())])

        checkpoint = str(folder / f"{name}-{world_size()}/checkpoint-3")
        resumed, _ = hugging_face(folder, "resumed", build, gradient_accumulation_steps=2)
        resumed.train(resume_from_checkpoint=checkpoint)
        torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)

    # The checkpoint of the run on one process, at another batch size and on this many.
    other, seen = hugging_face(folder, "other", folder / "text", per_device_train_batch_size=3, max_steps=5)
    other.train(resume_from_checkpoint=str(folder / "one-1/checkpoint-3"))
    assert sorted(from_every_rank(seen)) == sorted(windows(folder / "text")[12 : 12 + 6 * world_size()])


def loss_of_documents(build, split):
    """Summed by source, with each document alone."""
    import pyarrow.parquet as pq

    model, sums = llama()[0].eval(), {}
    sources = pq.read_table(build / f"{split}.docs.parquet")["source"].to_pylist()
    with TokenStore(build, split) as store, torch.no_grad():
        for number, source in enumerate(sources):
            ids, trained = torch.tensor(store[number].tolist()), torch.tensor(store.mask(number).tolist()[1:])
            losses = cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")[trained]
            sums[source] = sums.get(source, 0) + torch.tensor([losses.sum(), len(losses)])
    return sums


def packed_loss_is_that_of_the_documents_alone(folder):
    build = folder / "chat"
    expected = {split: loss_of_documents(build, split) for split in ("train", "val")}
    means = {split: float(torch.div(*sum(own.values()))) for split, own in expected.items()}
    for kind in (Trainer, SFTTrainer):
        keys = {"per_device_train_batch_size": 16, "gradient_accumulation_steps": 8, "per_device_eval_batch_size": 3}
        trainer, _ = hugging_face(folder, "loss", build, kind, {"drop_last": False}, logging_steps=1, **keys)
        metrics = trainer.evaluate()
        assert metrics["eval_loss"] == pytest.approx(means["val"], 1e-5)
        for source, (loss, count) in expected["val"].items():
            assert metrics[f"eval_{source}_loss"] == pytest.approx(float(loss / count), 1e-5)
        result = trainer.train()
        assert (result.global_step, result.training_loss) == (1, pytest.approx(means["train"], 1e-5)), (
            kind,
            result,
            means,
        )


class Bigram(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.seen, self.validated = torch.nn.Embedding(257, 257), [], []

    def training_step(self, batch):
        self.seen += batch[0].tolist()
        return cross_entropy(self.table(batch[0]).transpose(1, 2), batch[1])

    def on_validation_start(self):
        self.validated.append([])

    def validation_step(self, batch):
        self.validated[-1] += batch[0].tolist()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def fit(data, checkpoint=None, save_to=None, **keys):
    callbacks = [lightning.pytorch.callbacks.ModelCheckpoint(save_to, "{step}", every_n_train_steps=3, save_top_k=-1)]
    defaults = {"accelerator": "cpu", "devices": world_size(), "strategy": "ddp" if world_size() > 1 else "auto"}
    defaults |= {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults |= {"enable_checkpointing": bool(save_to), "callbacks": callbacks if save_to else []}
    lightning.Trainer(**defaults | keys).fit(model := Bigram(), data, ckpt_path=checkpoint)
    return model


def lightning_resumes_exactly_and_validates_on_the_same_windows(folder):
    for epochs, limit in ((None, {"max_steps": 8}), (1, {"max_epochs": 1})):
        keys = {"val_check_interval": 2, "limit_val_batches": 2, **limit}
        saved = folder / f"lightning-{epochs}-{world_size()}"
        unbroken, resumed = (
            fit(DataModule(folder / "text", batch_size=2, seq_len=ROW, epochs=epochs), **keys | own)
            for own in ({"save_to": saved}, {"checkpoint": saved / "step=3.ckpt"})
        )
        seen = from_every_rank(unbroken.seen)
        assert sorted(seen) == sorted(windows(folder / "text", len(seen), epochs=epochs))
        assert epochs is None or len(seen) > len(windows(folder / "text")) - 2 * world_size()
        assert resumed.seen == unbroken.seen[6:]
        assert torch.equal(resumed.table.weight, unbroken.table.weight)
        assert len(unbroken.validated) > 3 and all(each == unbroken.validated[0] for each in unbroken.validated)


def wrong_uses_are_refused(folder):
    loader = Loader(folder / "text", batch_size=2, seq_len=ROW)
    args = transformers.TrainingArguments(str(folder / "wrong"), use_cpu=True, max_steps=1, report_to=[])
    if world_size() == 1:
        with pytest.raises(TokenmillError, match=r"tokenmill\.trainers\.huggingface"):
            transformers.Trainer(llama()[0], args, train_dataset=loader).train()
    else:
        accelerator = Accelerator(cpu=True)
        with pytest.raises(TokenmillError, match=r"out of accelerator\.prepare"):
            next(iter(accelerator.prepare(DataLoader(loader, batch_size=None))))


def a_distributed_checkpoint_loads_into_a_changed_loader(folder):
    shape, place = {"batch_size": 1, "seq_len": ROW}, folder / f"dcp-{world_size()}"
    loader = Loader(folder / "text", **shape)
    loader.get_batch()
    dcp.save({"loader": loader}, checkpoint_id=place)
    changed = Loader({folder / "text": 1, folder / "chat": 0}, skip_steps=[1], **shape)
    dcp.load({"loader": changed}, checkpoint_id=place)
    loader.get_batch()
    assert changed.get_batch()[0].tolist() == loader.get_batch()[0].tolist()


def tensor_parallel_ranks_get_the_same_batch(folder):
    mesh = dist.init_device_mesh("cpu", (1, world_size()), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    whole, layer = torch.nn.Linear(ROW, 4).double(), torch.nn.Linear(ROW, 4).double()
    layer.load_state_dict(whole.state_dict())
    parallelize_module(layer, mesh["tp"], ColwiseParallel())
    for group in (mesh["dp"], mesh["dp"].get_group()):
        x, _ = Loader(folder / "text", batch_size=2, seq_len=ROW, device="cpu", group=group).get_batch()
        assert x.tolist() == windows(folder / "text", 2)
        torch.testing.assert_close(torch.cat(from_every_rank([layer(x.double()).detach()]), 1), whole(x.double()))

    trainer, _ = hugging_face(folder, "tp", folder / "text")
    trainer.model._tp_size = world_size()  # as from_pretrained(tp_plan=...) leaves it
    assert next(iter(trainer.get_train_dataloader()))["input_ids"].tolist() == windows(folder / "text", 2)


SCENARIOS = [
    trainer_trains_each_window_once_and_resumes_exactly,
    packed_loss_is_that_of_the_documents_alone,
    lightning_resumes_exactly_and_validates_on_the_same_windows,
    wrong_uses_are_refused,
    a_distributed_checkpoint_loads_into_a_changed_loader,
]

if __name__ == "__main__":
    for scenario in (*SCENARIOS, tensor_parallel_ranks_get_the_same_batch):
        scenario(Path(sys.argv[1]))
        print("passed", scenario.__name__)
