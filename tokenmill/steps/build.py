"""One run of a plan: a step for each source, then the join. Both may be called again after a passing fault."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from threading import Event, Lock
from typing import TYPE_CHECKING, Self

from tokenmill.audit.report.html import render_report
from tokenmill.concurrency import STOP, cores
from tokenmill.digest import digest
from tokenmill.errors import TokenmillError, TransientError
from tokenmill.mixing.select import Selection, select
from tokenmill.mixing.sieve import Sieve
from tokenmill.packing.pack import pack_split
from tokenmill.packing.publish import swap_in
from tokenmill.packing.record import make_manifest, take_samples
from tokenmill.parts.cache import PartCache
from tokenmill.parts.columns.evaluations import Evaluations, read_evaluations
from tokenmill.parts.tokenize import UnitJob
from tokenmill.plan.plan import Plan
from tokenmill.run.status import Progress, Result
from tokenmill.run.workers import Workers
from tokenmill.sources.rows import Reading
from tokenmill.sources.units import Unit
from tokenmill.steps.stream import Stream
from tokenmill.storage.location import Location
from tokenmill.storage.retry import describe
from tokenmill.storage.spill import Spill
from tokenmill.storage.staging import staging_folder
from tokenmill.storage.writer import FileWriter
from tokenmill.tokenizer.encoder import release_encoders
from tokenmill.tokenizer.resolve import FILE as TOKENIZER_FILE
from tokenmill.tokenizer.resolve import is_accelerated

if TYPE_CHECKING:
    from tokenmill.run.cluster import Cluster

#: A step that fails for a passing reason is tried again after each of these pauses.
RETRY_SECONDS = [2.0, 10.0]
#: Units in flight beyond the cores, when they spend part of their time waiting for a network.
WAITING_UNITS = 3
#: Packing this many tokens needs the memory more than a later build needs a warm encoder.
LARGE_BUILD_TOKENS = 32 << 20


class Build:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.stop = plan, Event()
        self._threads = plan.options.workers or cores()
        files = [inputs.units[0].files[0] for inputs in plan.sources.values() if inputs.units]
        local = plan.cache.is_local and all(Location(file.url).is_local for file in files)
        self._workers = Workers(self._threads + (0 if local else WAITING_UNITS))
        self._cache, self._connecting = PartCache(plan.cache), Lock()
        distrusted = self._cache.distrust_mark(plan.tokenizer.sha256).size() is not None
        self._accelerate = plan.options.accelerator and not distrusted
        self.streams = {name: self._stream(name, inputs.units, "units") for name, inputs in plan.sources.items()}
        self._validation_streams = {
            name: self._stream(name, inputs.validation_units, "validation_units")
            for name, inputs in plan.sources.items()
            if inputs.validation_units
        }
        self._refusal: TokenmillError | None = None
        self._finished: set[str] = set()
        self._cached: dict[str, bool] = {}
        self._asking = {name: Lock() for name in self.streams}
        self._evaluations: Evaluations | None = None
        self._reading_evaluations = Lock()
        self._packing = Progress("packing", 0, None, False)
        self.result: Result | None = None

    def _stream(self, name: str, units: list[Unit], kind: str) -> Stream:
        plan, source = self.plan, self.plan.recipe.sources[name]
        sieve = Sieve(plan.tokenizer.specials, source.min_length, source.max_length, seed=plan.recipe.seed)
        if kind == "units":
            sieve = replace(sieve, val_share=plan.curriculum.share("val"), test_share=plan.curriculum.share("test"))
        settings = Reading.of(source), plan.tokenizer, self._cache, sieve, self._accelerate, self._threads
        record = plan.loaded.pinned and plan.loaded.pinned["sources"][name]
        pinned = (record, record[kind]) if record else None  # type: ignore[literal-required]
        return Stream(name, source, [UnitJob(unit, *settings) for unit in units], self._workers, pinned)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop.set()
        self._workers.close()

    @contextmanager
    def _step(self) -> Iterator[None]:
        token = STOP.set(self.stop)
        try:
            self._connect()
            yield
        except OSError as error:
            where = f" ({error.filename})" if error.filename else ""
            raise TokenmillError(
                f"{describe(error)}{where}. Check the output and the cache for space and access."
            ) from None
        finally:
            STOP.reset(token)

    def _connect(self) -> None:
        """Every step begins here. The first one connects, and a refusal stands for the rest."""
        with self._connecting:
            if self._refusal:
                raise self._refusal
            if not self.plan.options.dask or self._workers.cluster:
                return
            streams = [stream for stream in self._all_streams() if not stream.source.local]
            files = [stream.jobs[0].unit.files[0] for stream in streams if stream.jobs]
            try:
                from tokenmill.run.cluster import Cluster

                self._workers.cluster = Cluster(self.plan.options.dask, self.plan.tokenizer, self.plan.cache, files)
            except TokenmillError as error:
                self._refusal = None if isinstance(error, TransientError) else error
                raise

    def _all_streams(self) -> list[Stream]:
        return [*self.streams.values(), *self._validation_streams.values()]

    @cached_property
    def needs(self) -> dict[str, int | None]:
        """The usable tokens that the layout is sure to need of each source. The join asks for any more."""
        curriculum = self.plan.curriculum
        budgets = {name: curriculum.budget(name) for name in self.streams}
        weights = {} if None in budgets.values() else {name: budget or 0 for name, budget in budgets.items()}
        val, test = (curriculum.counts(split, weights) for split in ("val", "test"))
        val = {name: tokens for name, tokens in val.items() if name not in self._validation_streams}
        return {
            name: None if budget is None else budget + val.get(name, 0) + test.get(name, 0)
            for name, budget in budgets.items()
        }

    def _streams_of(self, name: str) -> list[tuple[Stream, int | None]]:
        own = [(self._validation_streams[name], None)] if name in self._validation_streams else []
        return [(self.streams[name], self.needs[name]), *own]

    def source_key(self, name: str) -> str:
        """Equal when the source's step would name the same parts."""
        needs = [
            ([job.key for job in stream.jobs], repr(stream.jobs[:1] and stream.jobs[0].sieve), need)
            for stream, need in self._streams_of(name)
        ]
        return digest(str(self.plan.cache), self._accelerate, needs)

    def is_cached(self, name: str) -> bool:
        """Whether receipts that still held covered the source's need, when this was first asked."""
        with self._asking[name]:
            if name not in self._cached:
                self._cached[name] = False
                with suppress(TokenmillError, OSError):
                    self._cached[name] = all(stream.fill_from_cache(need) for stream, need in self._streams_of(name))
            return self._cached[name]

    def tokenize(self, name: str) -> list[str]:
        """A source's step. Returns the keys of its parts' receipts."""
        with self._step():
            if self.plan.evaluations and name == next(iter(self.streams)):
                # One core's work, so it runs beside the tokenizing. The join meets any fault in it again.
                self._workers.threads.submit(self._read_evaluations)
            for stream, need in self._streams_of(name):
                stream.fill(need)
        self._finished.add(name)
        return [entry.part.receipt.key for stream, _ in self._streams_of(name) for entry in stream.entries]

    def _read_evaluations(self) -> Evaluations | None:
        with self._reading_evaluations:
            if self.plan.evaluations and self._evaluations is None:
                self._evaluations = read_evaluations(self.plan)
            return self._evaluations

    def _select(self, spill: Spill) -> Selection:
        evaluations = self._read_evaluations()
        arguments = self.plan, self.streams, self._validation_streams, evaluations, spill, self._workers.threads
        selection = select(*arguments)
        if self._accelerate and any(stream.disagreed for stream in self._all_streams()):
            # A spot check is a sample: one failure puts all the accelerator's parts in doubt.
            self._accelerate = False
            if any(is_accelerated(entry.part.receipt.encoder) for _, entry in selection.shared.parts):
                for stream in self._all_streams():
                    stream.without_accelerator()
                return select(*arguments)
        return selection

    def _advance_packing(self, tokens: int) -> None:
        self._packing = self._packing._replace(tokens=self._packing.tokens + tokens)

    def _packing_cluster(self, staging: Location) -> "Cluster | None":
        cluster = self._workers.cluster
        return cluster if cluster and self.plan.recipe.shard_tokens and cluster.sees(staging) else None

    def join(self) -> Result:
        """Lay out, pack and publish."""
        plan = self.plan
        with self._step(), ExitStack() as stack:
            selection = self._select(stack.enter_context(closing(Spill())))
            self._finished.update(self.streams)
            self._packing = Progress(
                "packing", 0, sum(ledger.delivered.total() for ledger in selection.ledgers.values()), False
            )
            if (self._packing.goal or 0) > LARGE_BUILD_TOKENS:
                release_encoders()
            staging = stack.enter_context(staging_folder(plan.output.root))
            cluster = self._packing_cluster(staging)
            packed = {
                split: pack_split(plan, selection, split, staging, cluster, self._advance_packing)
                for split in selection.splits
            }
            disagreed = any(stream.disagreed for stream in self._all_streams())
            manifest = make_manifest(plan, selection, packed, self._evaluations, disagreed)
            if plan.loaded.pinned and manifest["id"] != plan.loaded.pinned["id"]:
                raise TokenmillError(
                    f"the pinned inputs now give the build {manifest['id']}, not {plan.loaded.pinned['id']}, so "
                    f"nothing was published. Use tokenmill {plan.loaded.pinned['tokenmill']}, which made it."
                )
            staged = {name: at for split in packed.values() for name, (at, _) in split.files.items()}
            report = render_report(manifest, take_samples(plan, selection)).encode(errors="backslashreplace")
            for name, data in ((TOKENIZER_FILE, plan.tokenizer.data), ("report.html", report)):
                with FileWriter(staging / name) as writer:
                    writer.write(data)
                staged[name], manifest["files"][name] = staging / name, writer.close()
            folder = swap_in(plan.output, staged, manifest)
        self._packing = self._packing._replace(done=True)
        streams = self._all_streams()
        tokenized, cached = sum(len(s.tokenized) for s in streams), sum(s.cached for s in streams)
        self.result = Result(manifest, str(folder), tokenized, cached, up_to_date=False)
        return self.result

    def source_progress(self, name: str) -> Progress:
        stream = self.streams[name]
        goal, tokens = self.needs[name] or stream.estimated_total(), stream.tokens_so_far()
        done = name in self._finished
        return Progress(name, min(tokens, goal or tokens), goal, done, len(stream.tokenized), stream.cached)

    def packing_progress(self) -> Progress:
        return self._packing

    def progress(self) -> list[Progress]:
        return [*map(self.source_progress, self.streams), *([self._packing] if self._packing.goal else [])]
