"""Run a trainer on one build, here or on a Dask worker, and read its losses."""

import json
import math
import os
import shlex
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from tokenmill.concurrency import pause
from tokenmill.digest import digest
from tokenmill.errors import TokenmillError
from tokenmill.plan.uses import state_of
from tokenmill.version import VERSION

_SCRIPTS = (".py", ".sh", ".yaml", ".yml", ".toml")


class RunFailed(TokenmillError):
    """The trainer ended badly, or wrote no losses."""


@dataclass(frozen=True)
class TrainCommand:
    text: str | None  # for the shell. None stands for the built-in trainer
    folder: str

    @property
    def key(self) -> str:
        """Hash the command, with the scripts and settings that it names."""
        try:
            words = shlex.split(self.text or "")
        except ValueError as error:
            raise TokenmillError(f"--train is no command that a shell could run: {str(error).lower()}.") from None
        files = [os.path.join(self.folder, word.rpartition("=")[2]) for word in words if word.endswith(_SCRIPTS)]
        return digest(self.text or VERSION, [state_of(f"file {file}") for file in files])


def _wait(process: "subprocess.Popen[bytes]") -> int:
    """Wait for the trainer. If the search is stopped, it ends with all that it has started."""
    try:
        while (code := process.poll()) is None:
            pause(0.02)
        return code
    except BaseException:
        with suppress(psutil.Error):
            for each in (*psutil.Process(process.pid).children(recursive=True), process):
                each.kill()
        process.wait()
        raise


def _losses(result: Path) -> dict[str, float]:
    example = 'Write one such as {"web": 3.1, "code": 2.4} to the file that TOKENMILL_RESULT names.'
    try:
        losses: Any = json.loads(result.read_bytes())
    except (OSError, ValueError):
        losses = None
    if not losses or not isinstance(losses, dict):
        raise RunFailed(f"the trainer wrote no JSON object of losses. {example}")
    for name, loss in losses.items():
        if type(loss) not in (int, float) or not math.isfinite(loss):
            raise RunFailed(f'the trainer gave {str(loss)[:40]} as the loss "{name}", which is no finite number.')
    return losses


def train(command: TrainCommand, build: str, seed: int) -> dict[str, float]:
    """Raises RunFailed."""
    arguments = ["sh", "-c", command.text] if command.text else [sys.executable, "-P", "-m", "tokenmill.tuning.gpt"]
    with TemporaryDirectory() as scratch, open(Path(scratch, "log"), "w+b") as log:
        result = Path(scratch, "result.json")
        given = {"TOKENMILL_BUILD": build, "TOKENMILL_SEED": str(seed), "TOKENMILL_RESULT": str(result)}
        folder = command.folder if os.path.isdir(command.folder) else None  # another machine may lack it
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        if code := _wait(subprocess.Popen(arguments, cwd=folder, env=os.environ | given, **streams)):
            log.seek(max(log.seek(0, os.SEEK_END) - 2000, 0))
            last = log.read().decode(errors="replace").strip().splitlines()[-1:] or ["it printed nothing"]
            raise RunFailed(f"the trainer ended with status {code}: {last[0][:300]}")
        return _losses(result)
