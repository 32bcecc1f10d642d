"""What decides a unit's documents, for the keys of its parts and the fingerprint of a build.

A setting enters only when it is set, and a correction only where it applies, so that right parts stay cached.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tokenmill.sources.content.signatures import is_quick_to_check, may_be_misnamed
from tokenmill.sources.folders.partitions import folder_values
from tokenmill.sources.formats.corrections import row_corrections
from tokenmill.sources.kinds import ARCHIVES
from tokenmill.sources.origins.corrections import origin_corrections, stable_url
from tokenmill.sources.origins.hub import PINNED
from tokenmill.sources.reading import Reading
from tokenmill.sources.units import InputFile


def _file_corrections(file: InputFile) -> Iterator[str]:
    if file.compression == "xz" and file.format not in ARCHIVES:
        yield "xz-streams"  # the file ended at padding, or at a damaged stream
    if not is_quick_to_check(file) and may_be_misnamed(file):
        yield "misnamed"  # a pointer, a tar or a WARC was text. The listing opens the others, so theirs can stay


def corrections(files: Iterable[InputFile], reading: Reading) -> list[str]:
    """A name for each way in which an earlier release may have misread these files."""
    return sorted(
        {
            name
            for file in files
            for name in (*_file_corrections(file), *row_corrections(file, reading), *origin_corrections(file))
        }
    )


def file_key(file: InputFile) -> tuple[Any, ...]:
    # A Hub file's identity is a hash of its content, and holds from commit to commit.
    url = None if file.url.startswith(PINNED) else stable_url(file.url)
    return url, file.identity, file.format, file.compression, *([file.options] if file.options else [])


def reading_key(files: Sequence[InputFile], reading: Reading) -> tuple[Any, ...]:
    where = [(each.column, each.operator, each.values) for each in reading.where]
    # Any other file's folders are in its URL.
    on_hub = (folder_values(file, [column for column, _, _ in where]) for file in files if file.url.startswith(PINNED))
    later = {
        "quotes": reading.quotes,
        "field": reading.field,
        "corrections": corrections(files, reading),
        "folders": [sorted(values.items()) for values in on_hub if values],
        "messages": reading.messages,
        "prompt": reading.prompt,
        "completion": reading.completion,
    }
    return reading.text, where, reading.encoding, reading.separator, *(item for item in later.items() if item[1])
