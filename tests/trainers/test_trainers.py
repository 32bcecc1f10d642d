"""The adapters against the real libraries, which tests/trainer-libraries.txt installs."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.project import Project, sentences
from tests.support.servers import free_port

for library in ("transformers", "trl", "lightning"):
    pytest.importorskip(library)
from tests.trainers import scenarios  # noqa: E402

ROOT = Path(__file__).parents[2]
TEMPLATE = "{% for m in messages %}|{% if loop.last %}{% generation %}{{ m.content }}{% endgeneration %}"
TEMPLATE += "{% else %}{{ m.content }}{% endif %}{% endfor %}"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("trainers"))
    texts = sentences(200, words=(1, 2))
    chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": text[::-1]}] for text in texts[:60]]
    project.build({"web": project.write("web.jsonl", texts)}, output="text", shuffle=True, validation=600)
    project.build(
        {
            "web": {"path": "web.jsonl", "tokens": 600},
            "chat": {
                "path": project.write("chat.jsonl", [{"messages": each} for each in chats]),
                "messages": "messages",
            },
        },
        tokenizer={"path": "bytes", "chat_template": project.write("chat.jinja", TEMPLATE)},
        packing={"best_fit": scenarios.ROW},
        **{"stages": "mixed", "shuffle": True, "validation": {"web": 200, "chat": 300}, "output": "chat"},
    )
    return project.folder


@pytest.mark.parametrize("scenario", scenarios.SCENARIOS)
def test_on_one_process(folder, scenario):
    scenario(folder)


def test_on_two_processes(folder):
    if not (folder / "one-1").exists():  # it resumes a run of one process
        scenarios.trainer_trains_each_window_once_and_resumes_exactly(folder)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={free_port()}", "-m", "tests.trainers.scenarios", folder]
    run = subprocess.run(command, capture_output=True, text=True, env=os.environ | LOOPBACK, cwd=ROOT, timeout=300)
    assert run.stdout.count("passed") == 2 * (len(scenarios.SCENARIOS) + 1), run.stderr[-6000:]


def test_lightning_under_spawn_gives_each_rank_its_own_windows(folder, monkeypatch):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    monkeypatch.syspath_prepend(ROOT)
    spawned, alone = (
        scenarios.fit(
            scenarios.DataModule(folder / "text", batch_size=size, seq_len=scenarios.ROW), max_steps=4, **keys
        )
        for size, keys in ((2, {"devices": 2, "strategy": "ddp_spawn"}), (4, {}))
    )
    scenarios.torch.testing.assert_close(spawned.table.weight, alone.table.weight)


def test_the_guide_runs(folder, monkeypatch):
    """Each of its examples, but for torchtitan's, on a small build and model."""
    monkeypatch.chdir(folder)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.DOTALL)
    for block in (each for each in blocks if "torchtitan" not in each):
        model, seen = scenarios.llama()
        names = {
            "model": model,
            "module": (module := scenarios.Bigram()),
            "optimizer": scenarios.torch.optim.SGD(model.parameters()),
        }
        names["tokenizer"] = scenarios.transformers.PreTrainedTokenizerFast(
            tokenizer_file="chat/tokenizer.json", eos_token="<|endoftext|>"
        )
        small = block.replace("out/mix", "chat").replace("1024", str(scenarios.ROW)).replace("=32", "=2")
        exec(small.replace("bf16=True", "bf16=False").replace("max_steps=10_000", "max_steps=3"), names)
        assert seen or module.seen, block
