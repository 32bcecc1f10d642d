"""A Hub split that only `datasets` knows how to read, as one stream."""

from collections.abc import Iterator

from tokenmill.sources.formats.columns import Columns
from tokenmill.sources.origins.hub import parse_pinned
from tokenmill.sources.rows import Reading, Rows
from tokenmill.sources.units import InputFile


def read(file: InputFile, start: int, end: int | None, reading: Reading) -> Iterator[Rows]:
    import datasets

    repo, commit, path = parse_pinned(file.url)
    config, _, split = path.rpartition("/")
    dataset = datasets.load_dataset(repo, config, split=split, revision=commit, streaming=True)
    row = 0
    for table in dataset.with_format("arrow").iter(1000):
        columns = Columns(table.schema, reading)
        for batch in table.to_batches():
            yield from columns.rows(batch, row)
            row += batch.num_rows
