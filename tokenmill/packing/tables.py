"""Write what lies beside a split's tokens: offsets, origins, provenance, pieces and masks."""

from collections import Counter
from contextlib import ExitStack, closing, suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.format.arrays import runs
from tokenmill.format.documents import arrow_array
from tokenmill.format.splits import MASK_SUFFIX
from tokenmill.mixing.best_fit import Packed
from tokenmill.mixing.layout import InputTable, Layout, SpanDocuments
from tokenmill.parts.cache import PartCache
from tokenmill.plan.plan import Plan
from tokenmill.storage.location import Location
from tokenmill.storage.writer import FileWriter, StoredFile
from tokenmill.tables.records import PADDING, Spill, SpilledArray, ends, joined
from tokenmill.tokenizer.utf8 import as_binary, binary_array, text_buffer

ROW_GROUP_DOCUMENTS = 1 << 17
_NAME = pa.dictionary(pa.int32(), pa.string())
_SCHEMA = pa.schema([("source", _NAME), ("file", _NAME), ("row", pa.int64()), ("byte", pa.int64())])


def _names(indices: np.ndarray, names: list[str]) -> pa.Array:
    texts = binary_array([name.encode(errors="backslashreplace") for name in names])
    return pa.DictionaryArray.from_arrays(arrow_array(indices), texts.cast(pa.string()))


class CrawlUrls:
    """Looks up the URLs of documents that came from a crawl. Each part's wait on disk once they are fetched."""

    def __init__(self, cache: PartCache, layout: Layout, stack: ExitStack) -> None:
        self._cache, self._parts, self._spill = cache, layout.parts, stack.enter_context(closing(Spill()))
        opened = (pair for each in layout.ledgers.values() for pair in each.opened + each.opened_for_validation)
        self._crawled = {part.receipt.key for unit, part in opened if unit.has_urls}
        self._fetched: dict[int, list[SpilledArray]] = {}

    def _of_part(self, part: int, starts: np.ndarray) -> pa.Array:
        if (receipt := self._parts[part].receipt).key not in self._crawled:
            return pa.nulls(len(starts), pa.large_binary())
        if part not in self._fetched:
            urls = binary_array([url.encode(errors="replace") for url in self._cache.urls(receipt)])
            arrays = np.cumsum(self._cache.index(receipt).lengths), *text_buffer(urls)
            self._fetched[part] = list(map(self._spill.put, arrays))
        stops, data, offsets = map(self._spill.get, self._fetched[part])
        return as_binary(data, offsets).take(arrow_array(np.searchsorted(stops, starts, "right")))

    def of(self, documents: np.ndarray) -> pa.Array:
        """Return the documents' URLs. Raises DamagedPart."""
        order = np.argsort(documents["part"], kind="stable")
        parts, firsts = np.unique(documents["part"][order], return_index=True)
        found = map(self._of_part, parts.tolist(), np.split(documents["start"][order], firsts[1:]))
        return pa.concat_arrays(list(found)).take(arrow_array(np.argsort(order))).cast(pa.string())


class SplitTables:
    def __init__(
        self, staging: Location, split: str, files: InputTable, urls: CrawlUrls | None, packed: bool, stack: ExitStack
    ) -> None:
        kinds = ["offsets.bin", "origins.bin", "sources.bin", "docs.parquet"]
        kinds += ["pieces.bin", "piece_order.bin"] if packed else []
        self._locations = {kind: staging / f"{split}.{kind}" for kind in kinds}
        self._writers = {kind: stack.enter_context(FileWriter(at)) for kind, at in self._locations.items()}
        self._files, self._urls = files, urls
        self._schema = _SCHEMA.append(pa.field("url", pa.string())) if urls else _SCHEMA
        self.sources: dict[str, int] = {}  # numbered as they first appear
        self._parquet = pq.ParquetWriter(
            pa.PythonFile(self._writers["docs.parquet"], "w"),
            self._schema,
            use_dictionary=["source", "file"],
            write_statistics=False,
            store_schema=False,
        )
        stack.callback(self._abandon)
        self._held: list[np.ndarray] = []
        self._tokens = self._pieces = self.documents = 0
        self._writers["offsets.bin"].write(np.zeros(1, "<u8"))

    def add_pieces(self, packed: Packed, position: int) -> None:
        """Call it before adding the documents that were packed."""
        pieces = packed.pieces.copy()
        pieces["position"] += position
        pieces["document"] += self.documents
        self._writers["pieces.bin"].write(pieces.view(np.uint8))
        self._writers["piece_order.bin"].write(packed.piece_order + self._pieces)
        self._pieces += len(pieces)

    def add_documents(self, documents: np.ndarray) -> None:
        offsets = self._tokens + ends(documents)
        self._writers["offsets.bin"].write(offsets)
        self._writers["origins.bin"].write(np.ascontiguousarray(documents["origin"]))
        self._tokens, self.documents = int(offsets[-1]), self.documents + len(documents)
        self._held.append(documents)
        if sum(map(len, self._held)) >= ROW_GROUP_DOCUMENTS:
            self._write_row_group()

    def _write_row_group(self) -> None:
        documents, self._held = joined(self._held), []
        numbers = documents["file"] - (lowest := int(documents["file"].min()))
        present = np.bincount(numbers) > 0
        files = [self._files[lowest + number] for number in np.flatnonzero(present).tolist()]
        file_indices = (np.cumsum(present, dtype=np.int32) - 1)[numbers]
        sources = {source: index for index, source in enumerate(dict.fromkeys(source for source, _ in files))}
        source_indices = np.array([sources[source] for source, _ in files], np.int32)[file_indices]
        numbered = np.array([self.sources.setdefault(source, len(self.sources)) for source in sources], "<u2")
        self._writers["sources.bin"].write(numbered[source_indices])
        places = np.ascontiguousarray(documents["place"])
        columns = [
            _names(source_indices, list(sources)),
            _names(file_indices, [file.name for _, file in files]),
            arrow_array(places, places >= 0),
            arrow_array(~places, places < 0),
            *([self._urls.of(documents)] if self._urls else []),
        ]
        self._parquet.write_batch(pa.RecordBatch.from_arrays(columns, schema=self._schema))

    def _abandon(self) -> None:
        with suppress(Exception):  # or the writer would try again, aloud, when it is collected
            self._parquet.close()
        self._parquet.is_open = False

    def close(self) -> dict[str, tuple[Location, StoredFile]]:
        if self._held:
            self._write_row_group()
        self._parquet.close()
        return {at.name: (at, self._writers[kind].close()) for kind, at in self._locations.items()}


class MaskWriter:
    def __init__(self, plan: Plan, layout: Layout, split: str, staging: Location, stack: ExitStack) -> None:
        self._cache, self._layout, self._spill = PartCache(plan.cache), layout, Spill()
        stack.callback(self._spill.close)
        self._location = staging / f"{split}{MASK_SUFFIX}"
        self._writer = stack.enter_context(FileWriter(self._location))
        self._masked = {name for name in plan.sources if plan.recipe.sources[name].masked}
        spans = layout.splits[split]
        chosen = ((name, each) for span in spans for name, own in span.chosen.items() for each in own)
        self._sources = {part: name for name, each in chosen for part in each.parts.tolist()}
        self._fetched: dict[int, SpilledArray] = {}
        self._odd = np.empty(0, bool)  # the bits that do not fill a byte yet

    def has_masked(self, span: SpanDocuments) -> bool:
        return any(chosen and name in self._masked for name, chosen in span.chosen.items())

    def _of_part(self, part: int) -> np.ndarray:
        if part not in self._fetched:
            self._fetched[part] = self._spill.put(self._cache.mask(self._layout.parts[part].receipt))
        return self._spill.mapped(self._fetched[part])

    def add(self, copies: np.ndarray, trained: Counter[str]) -> np.ndarray:
        """Return the mask of these copies, and count their trained tokens by source. Raises DamagedPart."""
        starts, lengths = (copies[key].astype(np.int64) for key in ("start", "length"))
        # The whole bytes that hold each copy's bits are gathered first: an index for each token costs eight times more.
        sizes = ((starts & 7) + lengths + 7) >> 3
        targets = np.cumsum(sizes) - sizes
        packed = np.repeat(np.where(copies["part"] == PADDING, 0, 0xFF).astype(np.uint8), sizes)
        order = np.argsort(copies["part"], kind="stable")
        parts, firsts = np.unique(copies["part"][order], return_index=True)
        groups = list(zip(parts.tolist(), np.split(order, firsts[1:]), strict=True))
        for part, own in groups:
            if self._sources.get(part) in self._masked:
                packed[runs(targets[own], sizes[own])] = self._of_part(part)[runs(starts[own] >> 3, sizes[own])]
        stretches = np.column_stack([starts & 7, lengths, 8 * sizes - (starts & 7) - lengths]).ravel()
        bits = np.unpackbits(packed, bitorder="little").view(bool)
        bits &= (wanted := np.repeat(np.tile([False, True, False], len(copies)), stretches))
        before = np.append(0, np.cumsum(np.bitwise_count(np.packbits(bits)), dtype=np.int64))
        counts, bits = before[targets + sizes] - before[targets], bits[wanted]
        for part, own in groups:
            if part in self._sources:
                trained[self._sources[part]] += int(counts[own].sum())
        waiting = np.append(self._odd, bits)
        whole, self._odd = np.split(waiting, [len(waiting) // 8 * 8])
        self._writer.write(np.packbits(whole, bitorder="little"))
        return bits

    def close(self) -> dict[str, tuple[Location, StoredFile]]:
        self._writer.write(np.packbits(self._odd, bitorder="little"))
        return {self._location.name: (self._location, self._writer.close())}
