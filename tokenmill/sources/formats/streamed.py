"""A Hub split as one stream of rows: from our own readers, file after file, or else from `datasets`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.inputs.hub import HubSplit, describe_split, files_of, parse_pinned, remote_name
from tokenmill.inputs.units import InputFile
from tokenmill.recipe.model import Input
from tokenmill.sources.faults import blamed_on
from tokenmill.sources.formats.columns import Columns
from tokenmill.sources.read import rows_of
from tokenmill.sources.reading import Reading
from tokenmill.sources.rows import Rows, choose_columns

_QUOTE_NONE = 3
_COLUMNS_AS_TYPED = 1000

_described = lru_cache(maxsize=64)(describe_split)


def _as_the_card_says(file: InputFile, split: HubSplit) -> InputFile:
    delimiter, names = split.settings.get("sep", ","), split.settings.get("names")
    if file.format == "zip":
        file = file.with_options(sorted=True)
    if names:
        return file.with_options(delimiter=delimiter, names=list(map(str, names)))
    if delimiter == "\t":  # it may only be inferred from another config's files, so the header has the last word
        return replace(file, format="tsv") if file.format == "csv" else file
    return file if delimiter == "," else file.with_options(delimiter=delimiter)


def _with_the_cards_settings(reading: Reading, split: HubSplit) -> Reading:
    """Add the settings of a dataset's card to the recipe's own, which come first."""
    settings = split.settings
    by_line = split.builder == "text" and "sample_by" not in settings
    encoding = settings.get("encoding") or "utf-8"
    return replace(
        reading,
        encoding=Input(encoding=encoding).encoding if reading.encoding == "utf-8" else reading.encoding,
        separator=reading.separator or ("\n" if by_line else None),
        quotes=reading.quotes or ("none" if settings.get("quoting") == _QUOTE_NONE else None),
        field=reading.field or settings.get("field"),
    )


def _text_rows(file: InputFile, end: int | None, reading: Reading, column: str) -> Iterator[Rows]:
    """Yield the rows of a text file. On the Hub, text is a table of one column, which `where` may name."""
    texts, values = choose_columns(reading, [column], [column])
    for rows in rows_of(file, 0, end, Reading(encoding=reading.encoding, separator=reading.separator)):
        cells = [text.decode() for text in rows.texts[0]] if values or reading.messages else []
        yield replace(
            rows, texts=[cells] if reading.messages else rows.texts * len(texts), values=dict.fromkeys(values, cells)
        )


def _by_our_readers(files: list[InputFile], split: HubSplit, end: int | None, reading: Reading) -> Iterator[Rows]:
    row = 0
    for file in files[:1] if end == 0 else files:
        with blamed_on(file, reading):
            is_text = split.builder == "text" and file.format in ("text", "zip")
            column = [*split.columns, "text"][0]
            for rows in _text_rows(file, end, reading, column) if is_text else rows_of(file, 0, end, reading):
                bad = {index: f"in {file.order_name}, {why}" for index, why in rows.bad.items()}
                yield replace(rows, places=np.arange(row, row + len(rows.places)), bad=bad)
                row += len(rows.places)


def _by_datasets(repo: str, commit: str, split: HubSplit, reading: Reading) -> Iterator[Rows]:
    import datasets

    if reading.separator or reading.quotes or reading.field:
        raise TokenmillError(
            f"only `datasets` can read {repo} as its card asks, and it knows no separator, quotes or field. "
            f"Remove the key, or name the files, as in path: {remote_name(repo)}@{commit}/FILE."
        )
    settings: dict[str, Any] = {}
    if split.builder in ("csv", "json", "text") and reading.encoding != "utf-8":
        settings["encoding"] = reading.encoding
    if split.builder == "csv" and "na_values" not in split.settings:  # or `NA` is no cell, and `007` a number
        settings |= {"keep_default_na": False, "na_values": [""]}
        settings |= {} if split.columns else {"converters": dict.fromkeys(range(_COLUMNS_AS_TYPED), _cell)}
    dataset = datasets.load_dataset(
        remote_name(repo), split.config, split=split.name, revision=commit, streaming=True, **settings
    )
    row = 0
    for table in dataset.with_format("arrow").iter(1000):
        columns = Columns(table.schema, reading)
        for batch in table.to_batches():
            yield from columns.rows(batch, row)
            row += batch.num_rows


def _cell(text: str) -> str | None:
    return text or None


def read(file: InputFile, start: int, end: int | None, reading: Reading) -> Iterator[Rows]:
    repo, commit, path = parse_pinned(file.url)
    config, _, name = path.rpartition("/")
    split = _described(repo, commit, config, name)
    if not split.is_read_by_us(reading.separator):
        return _by_datasets(repo, commit, split, reading)
    files = [_as_the_card_says(each, split) for each in files_of(repo, commit, split)]
    if path := file.option("only"):
        files = [each for each in files if each.order_name == path]
    return _by_our_readers(files, split, end, _with_the_cards_settings(reading, split))
