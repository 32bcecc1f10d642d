"""`tokenmill export`: choose the format, check the build and the folder, and write all or nothing."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import ModuleType

from tokenmill.audit.opening import open_named
from tokenmill.audit.terminal import advance, working
from tokenmill.errors import TokenmillError, suggest
from tokenmill.exports import llmc, megatron, nanotron, olmo, parquet, tokenstore
from tokenmill.exports.target import ASIDE_PREFIX, FileSet, Target, portions_by_folder, take_back_stopped_exports
from tokenmill.format.files import BuildFiles, check_file
from tokenmill.format.manifest import FORMAT, LATEST, MANIFEST, MASKED_VERSION
from tokenmill.format.text import one_line, plural, size
from tokenmill.storage.location import Location
from tokenmill.storage.retry import describe

LISTED_FILES = 20
#: Each has `write`; `NAMES`, a pattern for what it may put at the top of the folder; and `HOLDS_MASKS` and `UNPACKS`.
FORMATS = {
    "megatron": megatron,
    "llmc": llmc,
    "nanotron": nanotron,
    "olmo": olmo,
    "parquet": parquet,
    "tokenstore": tokenstore,
}


@dataclass(frozen=True)
class ExportResult:
    folder: str
    files: dict[str, int]  # bytes by name
    notes: list[str]

    def lines(self) -> Iterator[str]:
        yield f"Wrote {plural(len(self.files), 'file')}, {size(sum(self.files.values()))}, to {self.folder}"
        for name in list(self.files)[:LISTED_FILES]:
            yield f"{size(self.files[name]):>9}  {name}"
        if len(self.files) > LISTED_FILES:
            yield f"{'':>9}  and {len(self.files) - LISTED_FILES:,} more"


def export(
    path: str, format_name: str, to: str, *, per_stage: bool = False, allow_unmasked: bool = False
) -> ExportResult:
    if (format_ := FORMATS.get(format_name.lower())) is None:
        raise TokenmillError(f'there is no format "{format_name}". {suggest(format_name, FORMATS)}')
    with open_named(path, own_files_only=False) as build, working("exporting", _bytes_to_read(build)):
        manifest = build.manifest
        _check_fit(build, format_name, format_)
        if format_ is nanotron and manifest["format_version"] == MASKED_VERSION and not allow_unmasked:
            raise TokenmillError(
                f"{build.url} has loss masks, and nanotron does not read the .ds.loss files that would hold them, so a "
                "model would train on the prompts too. Choose --format parquet, or train with tokenmill's Loader. "
                "If your trainer reads those files, or you want every token trained, pass --allow-unmasked."
            )
        shards = {shard["file"] for split in manifest["splits"].values() for shard in split["shards"]}
        for name in sorted(manifest["files"].keys() - shards - {"report.html"}):
            check_file(build, name, advance)  # shards are checked as they are copied
        folders = portions_by_folder(build, per_stage)
        target = Target(Location.of(to))
        try:
            _check_folder(target, format_.NAMES, folders)
            for prefix, portions in folders.items():
                format_.write(FileSet(target, prefix), portions)
            files = target.commit()
        except BaseException as error:
            target.abort()
            if isinstance(error, OSError | NotImplementedError) or "botocore" in type(error).__module__:
                raise TokenmillError(f"cannot write to {target.folder}: {describe(error)}.") from None
            raise
    empty = [name for name, split in manifest["splits"].items() if not split["documents"]]
    notes = [*target.notes, *(f"{name} has no documents, so it has no files." for name in empty)]
    return ExportResult(str(target.folder), files, notes)


def _bytes_to_read(build: BuildFiles) -> int:
    """Count the bytes that an export reads. Packed shards are read twice."""
    files, splits = build.manifest["files"], build.manifest["splits"].values()
    again = [shard["file"] for split in splits for shard in split["shards"]] if build.manifest["packing"] else []
    return sum(files[name]["bytes"] for name in [*files, *again])


def _check_fit(build: BuildFiles, name: str, format_: ModuleType) -> None:
    packed = build.manifest["packing"] is not None
    if not format_.HOLDS_MASKS and any("trained" in split for split in build.manifest["splits"].values()):
        fitting = [other for other, each in FORMATS.items() if each.HOLDS_MASKS and (each.UNPACKS or not packed)]
        fitting = [other for other in fitting if other != "nanotron"]
        raise TokenmillError(
            f"{build.url} has loss masks, and the {name} format has no place for them, so a model would train on "
            f"the prompts too. Choose --format {' or '.join(fitting)}, or train with tokenmill's Loader."
        )
    if packed and not format_.UNPACKS:
        raise TokenmillError(
            f"{build.url} is packed in rows, and the {name} format cannot mark their padding or "
            "pieces. Set packing: concatenate and build again, which only repacks the cache."
        )


def _check_folder(target: Target, names: str, prefixes: Iterable[str]) -> None:
    folder = target.folder
    if folder.is_http:
        raise TokenmillError(f"cannot write to {folder}: HTTP is read-only. Export to disk or object storage.")
    take_back_stopped_exports(folder)
    present = sorted(folder.children())
    if LATEST in present or (MANIFEST in present and f'"{FORMAT}"'.encode() in (folder / MANIFEST).read()):
        raise TokenmillError(f"{folder} holds a build. Export to a folder of its own.")
    pattern = re.compile("|".join([names, *(prefix[:-1] for prefix in prefixes if prefix)]), re.IGNORECASE)
    if taken := [one_line(name) for name in present if pattern.fullmatch(name)]:
        listed = ", ".join(taken[:5]) + (f" and {len(taken) - 5:,} more" if len(taken) > 5 else "")
        raise TokenmillError(
            f"{folder} already holds {listed}, and an export replaces nothing. "
            "Remove the earlier files, or choose another folder with --to."
        )
    for name in present:
        if name.startswith(ASIDE_PREFIX):
            target.notes[f"{folder / name} is from another export. If that was stopped, remove it."] = None
