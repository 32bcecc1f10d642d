"""The cache of parts: tokenized units, each with a receipt that vouches for it.

`KEY.part` holds the tokens, then the index: for each document its text's hash, its origin, its place, its length,
its file and its size, column after column. The index can be read without the tokens. `KEY.notes` holds its notes, and
`KEY.receipt` the receipt, written last.
"""

import errno
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from tokenmill.digest import checksum, digest
from tokenmill.storage.location import Location
from tokenmill.tables.hashing import HASH

_COLUMNS: tuple[np.dtype[Any], ...] = (HASH, np.dtype("<u8"), np.dtype("<i8"), *[np.dtype("<u4")] * 3)
INDEX_BYTES = sum(column.itemsize for column in _COLUMNS)
READ_BYTES = 8 << 20
#: Ends the key of a column that depends on the very ids, which the index does not vouch for.
OF_TOKENS = " of tokens"
_MASK = "mask" + OF_TOKENS


class DamagedPart(Exception):
    """A part, or one of its columns, is missing or fails its checksum. The argument is the part's key."""


@contextmanager
def reading_part(receipt: "Receipt") -> Iterator[None]:
    try:
        yield
    except OSError as error:  # on S3, that includes a range past the end of a shortened object
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
            raise
        raise DamagedPart(receipt.key) from error


class Index(NamedTuple):
    hashes: np.ndarray
    origins: np.ndarray  # the high half of the hash of each text as it was read, before any transform
    places: np.ndarray
    lengths: np.ndarray
    files: np.ndarray
    sizes: np.ndarray  # of the texts, in bytes


@dataclass(frozen=True)
class Receipt:
    key: str
    documents: int
    tokens: int
    token_bytes: int
    tokens_checksum: str
    index_checksum: str
    text_bytes: int
    dropped: dict[str, int]
    bad_rows: list[Any]  # file, place, why
    repaired: int
    stored_end: int  # where the next part starts among the unit's stored bytes
    unit_bytes: int
    last: bool  # of its unit
    encoder: str
    uses: dict[str, str]  # the files and libraries that a `map` made it with: see plan/uses.py


@dataclass(frozen=True)
class PartCache:
    root: Location

    def _at(self, key: str, suffix: str) -> Location:
        return self.root / f"parts/{key[:2]}/{key}{suffix}"

    def data(self, key: str) -> Location:
        return self._at(key, ".part")

    def _read_sealed(self, location: Location) -> bytes | None:
        """Read what `_write_sealed` wrote, if it is there and whole."""
        sealed = location.read_if_present() or b""
        if sealed[:32] != checksum([location.name.encode(), sealed[33:]]).encode():
            return None
        with suppress(OSError):
            if location.is_local:
                os.utime(location.url)  # pruning goes by last use
        return sealed[33:]

    def _write_sealed(self, location: Location, data: bytes) -> None:
        location.write(checksum([location.name.encode(), data]).encode(), b"\n", data)

    def receipt(self, key: str) -> Receipt | None:
        data = self._read_sealed(self._at(key, ".receipt"))
        return Receipt(**json.loads(data)) if data else None

    def write(self, key: str, tokens: list[np.ndarray], index: Index, **facts: Any) -> Receipt:
        columns = [
            np.ascontiguousarray(column, kind).view(np.uint8) for column, kind in zip(index, _COLUMNS, strict=True)
        ]
        receipt = Receipt(
            key=key,
            documents=len(index.lengths),
            tokens=sum(map(len, tokens)),
            token_bytes=sum(each.nbytes for each in tokens),
            tokens_checksum=checksum(tokens),
            index_checksum=checksum(columns),
            **facts,
        )
        self.data(key).write(*tokens, *columns)
        self._write_sealed(self._at(key, ".receipt"), json.dumps(asdict(receipt)).encode())
        return receipt

    def index(self, receipt: Receipt) -> Index:
        data, size = b"", INDEX_BYTES * receipt.documents
        with reading_part(receipt):
            data = self.data(receipt.key).read(receipt.token_bytes, receipt.token_bytes + size) if size else data
        if checksum([data]) != receipt.index_checksum:
            raise DamagedPart(receipt.key)
        starts = np.cumsum([0, *(column.itemsize * receipt.documents for column in _COLUMNS)]).tolist()
        return Index(
            *(np.frombuffer(data, kind, receipt.documents, at) for kind, at in zip(_COLUMNS, starts, strict=False))
        )

    def token_bytes(self, receipt: Receipt, start: int) -> bytes:
        """Read `READ_BYTES` of the part's tokens, not yet checked."""
        with reading_part(receipt):
            return self.data(receipt.key).read(start, min(start + READ_BYTES, receipt.token_bytes))

    def all_token_bytes(self, receipt: Receipt) -> Iterator[bytes]:
        """Yield a part's tokens in chunks. Damage shows only after the last of them."""
        state = xxhash.xxh3_128()
        for start in range(0, receipt.token_bytes, READ_BYTES):
            state.update(data := self.token_bytes(receipt, start))
            if len(data) < min(READ_BYTES, receipt.token_bytes - start):
                break
            yield data
        if state.hexdigest() != receipt.tokens_checksum:
            raise DamagedPart(receipt.key)

    def tokens(self, receipt: Receipt, dtype: str) -> np.ndarray:
        with reading_part(receipt):
            data = self.data(receipt.key).read(0, receipt.token_bytes) if receipt.tokens else b""
        if checksum([data]) != receipt.tokens_checksum:
            raise DamagedPart(receipt.key)
        return np.frombuffer(data, dtype)

    def is_whole(self, receipt: Receipt) -> bool:
        with suppress(DamagedPart):
            self.index(receipt)
            return all(self.all_token_bytes(receipt))
        return False

    def forget(self, key: str) -> None:
        self._at(key, ".receipt").remove()
        self.data(key).remove()
        self._at(key, ".notes").remove()

    def notes(self, receipt: Receipt) -> bytes | None:
        return self._read_sealed(self._at(receipt.key, ".notes"))

    def write_notes(self, key: str, data: bytes) -> None:
        self._write_sealed(self._at(key, ".notes"), data)

    def _column_at(self, receipt: Receipt, column_key: str) -> Location:
        tokens = [receipt.tokens_checksum] if column_key.endswith(OF_TOKENS) else []
        return self._at(digest(receipt.key, receipt.index_checksum, column_key, *tokens), ".sidecar")

    def column(self, receipt: Receipt, column_key: str) -> bytes | None:
        return self._read_sealed(self._column_at(receipt, column_key))

    def write_column(self, receipt: Receipt, column_key: str, data: bytes) -> None:
        self._write_sealed(self._column_at(receipt, column_key), data)

    def mask(self, receipt: Receipt) -> np.ndarray:
        """Read a bit for each token of a masked source's part, lowest first."""
        if (data := self.column(receipt, _MASK)) is None:
            raise DamagedPart(receipt.key)
        return np.frombuffer(data, np.uint8)

    def write_mask(self, receipt: Receipt, trained: np.ndarray) -> None:
        self.write_column(receipt, _MASK, np.packbits(trained, bitorder="little").tobytes())

    def urls(self, receipt: Receipt) -> list[str]:
        """Read the URL of each document of a crawl's part."""
        if (data := self.column(receipt, "urls")) is None:
            raise DamagedPart(receipt.key)
        return json.loads(data)

    def write_urls(self, receipt: Receipt, urls: list[str]) -> None:
        self.write_column(receipt, "urls", json.dumps(urls).encode())

    def extracted(self, key: str) -> bytes | None:
        return self._read_sealed(self._at(key, ".sidecar"))

    def write_extracted(self, key: str, data: bytes) -> None:
        with suppress(OSError):  # `plan` may only read the cache, and a build meets the fault at its first part
            self._write_sealed(self._at(key, ".sidecar"), data)

    def distrust_mark(self, tokenizer_sha256: str) -> Location:
        """Return the file that exists once the accelerator has failed a spot check on this tokenizer."""
        return self.root / f"distrusted/{tokenizer_sha256}"
