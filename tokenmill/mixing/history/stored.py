"""Read the documents of an earlier build's split, with what they are known by in a later build."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.chat.conversation import Conversation
from tokenmill.chat.template import stored_template
from tokenmill.concurrency import check_stop
from tokenmill.format.codec import TextCodec
from tokenmill.format.files import BuildFiles
from tokenmill.format.manifest import CHAT_TEMPLATE, sources_of
from tokenmill.format.provenance import Provenance
from tokenmill.format.splits import SplitReader
from tokenmill.mixing.history.passes import ADDRESS, ORIGIN, addresses, file_address
from tokenmill.mixing.tables.hashing import widened
from tokenmill.mixing.tables.records import reaching
from tokenmill.plan.plan import Plan
from tokenmill.sources.arrays import stored_numbers
from tokenmill.tokenizer.utf8 import binary_array

READ_TOKENS = 2 << 20
_SAID = "Vexholm"
_PROBES = [("user", "assistant") * 2, ("system", "user", "assistant"), ("user", "assistant", "tool", "assistant")]


@dataclass(frozen=True)
class StoredDocuments:
    """Consecutive documents of a split."""

    first: int
    tokens: np.ndarray
    lengths: np.ndarray


class StoredSplit:
    def __init__(self, build: BuildFiles, split: str, plan: Plan) -> None:
        self._build, self._plan, self.reader = build, plan, SplitReader(build, split)
        self._sources = sources_of(build.manifest, split)

    def runs(self, first: int, wanted: np.ndarray) -> Iterator[StoredDocuments]:
        """Yield runs of the documents from `first` on, which between them hold all the wanted ones."""
        split = self.reader
        offsets = split.offsets.read(first, first + len(wanted) + 1).astype(np.int64)
        lengths, numbers, at = np.diff(offsets), np.flatnonzero(wanted), 0
        while (next_wanted := np.searchsorted(numbers, at)) < len(numbers):
            check_stop()
            start = int(numbers[next_wanted])
            at = start + reaching(lengths[start:], READ_TOKENS)
            if split.packed:
                tokens = np.concatenate(split.documents(range(first + start, first + at)))
            else:
                tokens = split.tokens.read(offsets[start], offsets[at])
            yield StoredDocuments(
                first + start, tokens.astype(self._plan.tokenizer.dtype, copy=False), lengths[start:at]
            )

    @cached_property
    def _provenance(self) -> Provenance:
        return Provenance(self._build, self.reader.name)

    def _column(self, name: str, first: int, end: int) -> Any:
        return pa.concat_arrays([batch[name] for batch in self._provenance.batches(first, end)])

    @cached_property
    def _sizes(self) -> dict[str, int]:
        return {file["name"]: file["size"] for source in self._sources.values() for file in source["inputs"]}

    def _file_address(self, name: str) -> int:
        stored = name
        while stored and stored not in self._sizes:  # an archive's member
            stored = stored.rpartition("/")[0]
        return file_address(stored, self._sizes.get(stored, 0), name)

    def origins(self, first: int, end: int) -> np.ndarray:
        """Return the documents' origins as keys or, from a release that stored none, their files and rows."""
        if (name := f"{self.reader.name}.origins.bin") in self._build.manifest["files"]:
            return widened(self._build.array(name, "<u8").read(first, end), ORIGIN)
        names = pc.dictionary_encode(self._column("file", first, end))
        files = np.array([self._file_address(each) for each in names.dictionary.to_pylist()], np.uint64)
        places = pc.coalesce(self._column("row", first, end), pc.bit_wise_not(self._column("byte", first, end)))
        return widened(addresses(files[stored_numbers(names.indices)], stored_numbers(places)), ADDRESS)

    @cached_property
    def _markup(self) -> re.Pattern[str]:
        """Match what the chat template writes round the messages. A source's rows are signed without it."""
        from tokenmill.chat.render import render_all

        template, tokenizer = self._plan.template, self._plan.tokenizer
        if record := self._build.manifest.get("chat_template"):
            file = self._build.file(CHAT_TEMPLATE)
            template = stored_template(record["name"], file.read(0, file.size).tobytes().decode(), record["variables"])
        probes = [Conversation([{"role": role, "content": _SAID} for role in roles]) for roles in _PROBES]
        rendered = filter(None, render_all(probes, template, tokenizer, "all")[0] if template else ())
        pieces = {piece.strip() for each in rendered for piece in each.text.split(_SAID)} - {""}
        longest_first = sorted(pieces | set(tokenizer.special_spellings), key=lambda piece: (-len(piece), piece))
        # A tokenizer may not give white space back as it was.
        return re.compile("|".join(r"\s*".join(map(re.escape, re.findall(r"\w+|\S", each))) for each in longest_first))

    @cached_property
    def _codec(self) -> TextCodec:
        tokenizer = self._plan.tokenizer
        return TextCodec(tokenizer.data, (tokenizer.eos, tokenizer.bos))

    def signatures(self, run: StoredDocuments, wanted: np.ndarray) -> np.ndarray:
        from tokenmill.cleaning.minhash import signatures_of

        sources = self._column("source", run.first, run.first + len(wanted)).to_pylist()
        documents, texts = np.split(run.tokens, np.cumsum(run.lengths)[:-1]), []
        for index in np.flatnonzero(wanted).tolist():
            if self._sources[sources[index]].get("masked"):
                texts.append(self._markup.sub("\n\n", self._codec.decode(documents[index])).strip())
            else:
                texts.append(self._codec.decode(documents[index][self._plan.tokenizer.specials - 1 : -1]))
        return signatures_of(binary_array([text.encode() for text in texts]))
