"""The rows of documents that are known by their byte in a JSONL or token file."""

import numpy as np

from tokenmill.audit.terminal import advance, working
from tokenmill.errors import TokenmillError
from tokenmill.format.manifest import InputRecord, Manifest, sources_of
from tokenmill.inputs.files import row_ends
from tokenmill.inputs.stored import InputChanged, check_unchanged, open_bytes
from tokenmill.inputs.units import InputFile
from tokenmill.storage.location import Location
from tokenmill.storage.pinned import Array
from tokenmill.storage.retry import describe

BLOCK_BYTES = 4 << 20


class _LineCounter:
    """Counts through an input once, however many documents ask."""

    def __init__(self, record: InputRecord) -> None:
        self._file = InputFile(**record)
        try:
            check_unchanged(self._file)
        except InputChanged:
            raise TokenmillError(f"{self._file.name} has changed or gone since the build read it.") from None
        self._before = [0]  # the line feeds before each block

    def rows(self, starts: Array) -> Array:
        rows, blocks = np.empty(len(starts), np.int64), starts // BLOCK_BYTES
        needed = sorted({*np.unique(blocks).tolist(), *range(len(self._before) - 1, blocks.max())})
        spans = [(block * BLOCK_BYTES, min((block + 1) * BLOCK_BYTES, self._file.size)) for block in needed]
        with open_bytes(self._file, spans) as stored, working(f"counting the rows of {self._file.name}", len(spans)):
            for block, (start, end) in zip(needed, spans, strict=True):
                stored.seek(start)
                feeds = row_ends(self._file, start, stored.read(end - start))
                if block + 1 == len(self._before):
                    self._before.append(self._before[block] + len(feeds))
                chosen = blocks == block
                rows[chosen] = self._before[block] + np.searchsorted(feeds, starts[chosen])
                advance(1)
        return rows


class InputRows:
    def __init__(self, manifest: Manifest, split: str, *, remote: bool = True) -> None:
        self._sources, self._remote = sources_of(manifest, split), remote
        self._inputs: dict[tuple[str, str], _LineCounter] = {}

    def at(self, source: str, file: str, starts: Array) -> Array:
        """Return the row of the line at each byte. Raises TokenmillError if the input cannot be counted."""
        try:
            if (source, file) not in self._inputs:
                record = next(each for each in self._sources[source]["inputs"] if each["name"] == file)
                if not self._remote and not Location(record["url"]).is_local:
                    raise TokenmillError(f"{file} is not on this machine.")
                self._inputs[source, file] = _LineCounter(record)
            return self._inputs[source, file].rows(starts)
        except OSError as error:
            raise TokenmillError(f"cannot read {file}: {describe(error)}.") from None
