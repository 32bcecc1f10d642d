"""Read the columns of a run of parts, one part after another."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future

from tokenmill.concurrency import result_of
from tokenmill.parts.cache import INDEX_BYTES, DamagedPart, PartCache
from tokenmill.parts.columns.column import AnyColumn, NamedColumns, cached_columns
from tokenmill.parts.job import Part

#: From a remote cache, each source may have this much on its way.
AHEAD_BYTES = 4 << 20
AHEAD_PARTS = 16


def columns_in_turn(
    cache: PartCache, parts: Sequence[Part], columns: Sequence[AnyColumn], lookups: Executor
) -> Iterator[NamedColumns]:
    """Raises DamagedPart when an index or a column has gone."""

    def read(part: Part) -> NamedColumns:
        found = cached_columns(cache, part.receipt, columns)
        if any(column.name not in found for column in columns):
            raise DamagedPart(part.receipt.key)
        return found

    width = INDEX_BYTES + sum(column.dtype.itemsize for column in columns)
    coming: dict[int, Future[NamedColumns]] = {}
    for number, part in enumerate(parts):
        size = 0
        for later, each in enumerate(
            () if cache.root.is_local else parts[number + 1 : number + AHEAD_PARTS], number + 1
        ):
            if (size := size + width * each.receipt.documents) > AHEAD_BYTES:
                break
            if later not in coming:
                coming[later] = lookups.submit(read, each)
        yield result_of(coming.pop(number)) if number in coming else read(part)
