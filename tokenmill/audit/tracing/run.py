"""A training run's steps. The loader itself says which windows they hold, so the two cannot disagree."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from tokenmill.audit.tracing.numbers import ranges_of
from tokenmill.audit.tracing.traced import TracedDocument, documents_at
from tokenmill.errors import TokenmillError, redact
from tokenmill.format.splits import SplitReader
from tokenmill.loader import Loader
from tokenmill.loader.served import saved_state
from tokenmill.loader.windows.resume import build_states, position_in


def window_width(split: SplitReader, seq_len: int) -> int:
    """A window holds one token more than `seq_len`, for the last target. A packed row does not."""
    return seq_len + (not split.packed)


def _settled(kind: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The run's settings: as given, or else as its state has them."""
    options = dict(given)
    if (state := options.get("state")) is not None:
        state = options["state"] = position_in(state if isinstance(state, Mapping) else saved_state(state))
        saved: Mapping[str, Any] = next(iter(build_states(state).values()))
        options |= {
            key: saved.get(key) for key in ("seq_len", "max_seq_len", "order", "seed") if options.get(key) is None
        }
    if options.get("batch_size") is None or options.get("seq_len") is None:
        purpose = " to list its steps" * (kind == "document")
        raise TokenmillError(f"--{kind} needs the run's --batch-size (per rank) and --seq-len{purpose}.")
    if options.get("rank") and options.get("world_size") is None:
        raise TokenmillError("--rank needs the run's --world-size.")
    if (skipped := options.get("skip_steps")) is not None:
        options["skip_steps"] = list(ranges_of("skipped step", skipped))
    # Left to itself, the loader would take its rank from the environment of whoever traces.
    return options | {name: value for name, value in (("rank", 0), ("world_size", 1)) if options.get(name) is None}


@dataclass(frozen=True)
class Run:
    splits: list[SplitReader]  # one for each build
    is_blend: bool
    loader: Loader
    options: dict[str, Any]
    skipped: list[range]

    @staticmethod
    def open(splits: list[SplitReader], weights: list[float] | None, kind: str, given: Mapping[str, Any]) -> "Run":
        """`kind` is what was asked for, for messages. The caller closes the loader."""
        options, urls = _settled(kind, given), [split.build.url for split in splits]
        state = options.pop("state", None)
        loader = Loader(dict(zip(urls, weights, strict=True)) if weights else urls[0], splits[0].name, **options)
        skipped = options.get("skip_steps") or []
        if state is not None:
            loader.load_state_dict(state)
            skipped += [range(first, end) for first, end, *_ in state.get("skip_steps", [])]
        return Run(splits, bool(weights), loader, options, skipped)

    def _named(self, split: SplitReader) -> str | None:
        return redact(split.build.url) if self.is_blend else None

    def _windows(self, step: int) -> Iterator[tuple[str, int]]:
        """Each row's build, and its start there."""
        return zip(self.loader.window_builds(step), self.loader.window_starts(step).tolist(), strict=True)

    def documents_of(self, steps: list[int]) -> list[TracedDocument]:
        """Those of this rank's batches, by step and then by row."""
        rows = [(step, row, *window) for step in steps for row, window in enumerate(self._windows(step))]
        skipped = {step for step in steps if any(step in each for each in self.skipped)}
        source = self.options.get("source")
        found: list[list[TracedDocument]] = [[] for _ in rows]
        for split in self.splits:
            width = window_width(split, self.options["seq_len"])
            end = next(
                (span["end"] for span in split.record["spans"] if span["name"] == source), split.record["tokens"]
            )
            starts = {index: start for index, (*_, url, start) in enumerate(rows) if url == split.build.url}
            indices = list(starts)
            for each in documents_at(split, [(start, min(start + width, end)) for start in starts.values()]):
                step, sequence, *_ = rows[index := indices[each.sequence]]
                found[index].append(
                    replace(each, sequence=sequence, step=step, skipped=step in skipped, build=self._named(split))
                )
        return list(chain.from_iterable(found))

    def with_steps(
        self, split: SplitReader, documents: list[TracedDocument], rank: int | None
    ) -> Iterator[TracedDocument]:
        """Each with the windows that serve it: to one rank, or to any."""
        for document in documents:
            pieces = split.pieces_of([document.document])
            ranges = list(zip(pieces.position.tolist(), (pieces.position + pieces.length).tolist(), strict=True))
            serving = self.loader.steps_serving(ranges, split.build.url)
            windows = [window._asdict() for window in serving if rank in (None, window.rank)]
            steps = sorted({window["step"] for window in windows})
            yield replace(document, steps=steps, windows=windows, build=self._named(split))
