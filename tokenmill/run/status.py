"""What a build tells whoever watches it, its warnings included, and what it returns."""

import logging
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from tokenmill.format.manifest import Manifest
from tokenmill.plan.plan import Plan
from tokenmill.plan.warnings import BuildWarning

PACKING = "packing"


class Progress(NamedTuple):
    """What a step tells its listener: of a source, or of the packing."""

    source: str | None
    tokens: int
    goal: int | None
    estimated: bool = False  # the goal is, since all of a source is asked for
    done: bool = False
    tokenized: int = 0  # units
    cached: int = 0

    @property
    def name(self) -> str:
        return PACKING if self.source is None else self.source


class LogLine(NamedTuple):
    """What a worker has logged."""

    level: int
    text: str


@dataclass(frozen=True)
class Result:
    manifest: Manifest
    output: str
    tokenized: int  # units
    cached: int
    up_to_date: bool
    replaced: str | None = None  # a sentence on the build that the output held before
    warnings: tuple[BuildWarning, ...] = ()  # of a build that was made now

    @staticmethod
    def of_current(plan: Plan) -> "Result":
        assert plan.current
        output, manifest = plan.current
        units = sum(len(source["units"]) + len(source["validation_units"]) for source in manifest["sources"].values())
        return Result(manifest, str(output), 0, units, not plan.resumed)

    def as_json(self) -> dict[str, Any]:
        splits = self.manifest["splits"]
        return {
            "id": self.manifest["id"],
            "output": self.output,
            "up_to_date": self.up_to_date,
            "replaced": self.replaced,
            "dtype": self.manifest["dtype"],
            "tokens": {name: split["tokens"] for name, split in splits.items()},
            "documents": {name: split["documents"] for name, split in splits.items()},
            "units": {"tokenized": self.tokenized, "cached": self.cached},
            "encoders": self.manifest["tokenizer"]["encoders"],
            "warnings": self.manifest["warnings"],
        }


#: Several builds may run in one process, and each has a log of its own.
_OWNER: ContextVar["WarningRelay | None"] = ContextVar("notices", default=None)


class WarningRelay(logging.Handler):
    """Passes warnings on.

    With nowhere to `send` them, it holds them: the command looks its inputs up before there is a run.
    """

    def __init__(self, send: Callable[[str], object] | None = None) -> None:
        super().__init__(logging.WARNING)
        self.held: list[str] = []
        self._send = send or self.held.append

    def emit(self, record: logging.LogRecord) -> None:
        if _OWNER.get() is self:
            self._send(record.getMessage())

    def __enter__(self) -> Self:
        self._token = _OWNER.set(self)
        logging.getLogger("tokenmill").addHandler(self)
        return self

    def __exit__(self, *_: object) -> None:
        logging.getLogger("tokenmill").removeHandler(self)
        _OWNER.reset(self._token)
