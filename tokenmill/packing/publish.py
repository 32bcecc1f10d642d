"""Put a staged build in the place of the one before, without ever showing a mixture.

Every change to the output is a move out of the staging folder: the mark, the files, the manifest. Whoever takes the
lock first clears the staging folders of earlier holders, so one that wakes up late has nothing left to move.
"""

import json
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from threading import Event
from typing import Any

from tokenmill.concurrency import STOP, Threads, in_parallel, result_of
from tokenmill.errors import TokenmillError, TransientError
from tokenmill.format.manifest import FORMAT, FORMAT_VERSION, LATEST, MANIFEST, Manifest, parse_manifest
from tokenmill.format.output import BUILD_FILE, OPTIONAL_FILES, Output, belongs, owned_files, take_samples
from tokenmill.storage.location import Location
from tokenmill.storage.s3 import copy_object, size_and_label
from tokenmill.storage.staging import (
    Journal,
    clear_abandoned,
    clear_staging,
    has_journal,
    locked,
    read_journal,
    staging_folders,
    write_journal,
)
from tokenmill.storage.sync import is_abandoned

MOVES_AT_ONCE = 8
_SMALL_BYTES = 1 << 20
#: Starts the names of what one attempt at a swap adds to the staging folder.
_ATTEMPT = "attempt-"


def swap_in(output: Output, staged: Mapping[str, Location], manifest: Manifest) -> Location:
    """Move the staged files into the output, in place of the earlier build.

    A failure before the mark leaves the earlier build whole. After it, readers refuse until the swap is finished.

    Calling this again finishes it, and so does `finish_swap` in a later run. The manifest gains its `samples`.
    """
    root = output.root
    staging = root / staged[next(iter(staged))].url.removeprefix((root / "").url).partition("/")[0]
    # An earlier call may have moved some files, and its journal has their samples.
    known = earlier["manifest"]["samples"] if (earlier := read_journal(staging)) else {}
    files = [(at, manifest["files"][name]) for name, at in staged.items()]
    try:
        taken = known | take_samples((at, file) for at, file in files if file["sha256"] not in known)
    except FileNotFoundError:
        raise _taken_over(root) from None
    manifest["samples"] = {file["sha256"]: taken[file["sha256"]] for _, file in files if file["sha256"] in taken}
    paths = {name: at.url.removeprefix((staging / "").url) for name, at in staged.items()}
    journal = Journal(place=output.place(manifest), staged=paths, manifest=manifest)
    with locked(root) as check_lock:
        if (folder := _swap(output, staging, journal, check_lock)) is None:
            raise _taken_over(root)
    return folder


def _taken_over(root: Location) -> TokenmillError:
    return TokenmillError(f"another process took over {root} and cleared this build's files. Run the build again.")


def finish_swap(output: Output, fingerprint: str) -> tuple[Location, Manifest] | None:
    """Publish the build with this fingerprint, if an earlier run staged it and failed in its swap."""
    for staging in staging_folders(output.root):
        if (journal := read_journal(staging)) is None:
            continue
        try:
            manifest = parse_manifest(_json(journal["manifest"]), str(staging))
        except TokenmillError:
            continue
        if (manifest["fingerprint"], journal["place"]) != (fingerprint, output.place(manifest)):
            continue
        with locked(output.root) as check_lock:
            sound = has_journal(staging) and _is_as_staged(staging, journal)
            folder = _swap(output, staging, journal, check_lock) if sound else None
        if folder is not None:
            tidy(output)
            return folder, manifest
    return None


def _is_as_staged(staging: Location, journal: Journal) -> bool:
    """Tell whether the files that another run left, and has not moved yet, are still its manifest's."""
    manifest = journal["manifest"]

    def is_sound(name: str) -> bool:
        at, file = staging / journal["staged"][name], manifest["files"][name]
        samples = None if file["bytes"] <= _SMALL_BYTES else manifest["samples"]
        return belongs(at, file, samples) or at.size() is None

    return all(in_parallel(is_sound, journal["staged"], MOVES_AT_ONCE))


def tidy(output: Output) -> None:
    """Clear what killed builds left beside a build that is up to date."""
    with suppress(OSError, TokenmillError):  # the output may be read-only
        clear_abandoned(output.root, keep_swaps=False)


def _swap(output: Output, staging: Location, journal: Journal, check_lock: Callable[[], None]) -> Location | None:
    """Swap the staged files in, under the lock. Return None, with nothing changed, if a file is missing."""
    root, place, manifest = output.root, journal["place"], journal["manifest"]
    folder = root / place if place else root
    held = _sizes_in(staging, journal["staged"].values())
    if (to_move := _still_to_move(journal, held, folder, resumed=has_journal(staging))) is None:
        return None
    output.refuse_foreign_files(folder, journal["staged"])
    _fence(staging, [name for name in held if name.startswith(_ATTEMPT)], check_lock)

    present = folder.children()
    foreign = set(filter(BUILD_FILE.fullmatch, present)) - OPTIONAL_FILES if output.overwrite else set()
    replaced = owned_files(folder) | foreign
    stale = (replaced - {MANIFEST, *journal["staged"]}) | set(filter(is_abandoned, present))
    mark = {"format": FORMAT, "format_version": FORMAT_VERSION, "status": "publishing"}
    attempt = f"{_ATTEMPT}{uuid.uuid4().hex[:12]}."
    # Written beforehand, so that a full disk cannot stop the swap.
    records = {"mark": _json(mark | {"files": [*journal["staged"], *stale]}), MANIFEST: _json(manifest)}
    if place:
        records[LATEST] = _json({"id": manifest["id"], "path": place})
    for name, data in records.items():
        (staging / (attempt + name)).write(data, durable=True)
    write_journal(staging, journal)
    folder.make_folder()
    folder.sync_path()

    def move(source: Location, target: Location, size: int, label: str | None = None) -> None:
        check_lock()
        try:
            if root.is_s3:
                copy_object(source, target, size, label)
            else:
                source.move_to(target)
        except (OSError, TransientError):
            check_lock()  # the likelier cause, and the better message
            raise

    def record(name: str, target: Location) -> None:
        move(staging / (attempt + name), target, len(records[name]))
        target.parent.sync_names()

    def swap(name: str) -> None:
        if name in to_move:
            file = manifest["files"][name]
            move(staging / journal["staged"][name], folder / name, file["bytes"], file["sha256"])
            return
        check_lock()
        if folder.is_local:  # a rename fails once the staging folder is gone, and a removal would not
            with suppress(FileNotFoundError):
                (folder / name).move_to(staging / (attempt + name))
        else:
            (folder / name).remove()

    record("mark", folder / MANIFEST)
    _all_or_stop(swap, sorted(to_move | stale))
    folder.sync_names()
    record(MANIFEST, folder / MANIFEST)
    if place:
        record(LATEST, root / LATEST)
    with suppress(OSError, TransientError):  # it is published, and the next build tidies up
        check_lock()
        clear_staging(staging)
    return folder


def _sizes_in(staging: Location, paths: Iterable[str]) -> dict[str, int]:
    """Return the sizes of the files at the top of the folder and beside these paths."""
    folders = {"", *(path[: path.rfind("/") + 1] for path in paths)}
    return {at + name: size for at in folders for name, size in (staging / at).children().items()}


def _still_to_move(journal: Journal, held: Mapping[str, int], folder: Location, resumed: bool) -> set[str] | None:
    files, staged = journal["manifest"]["files"], journal["staged"]
    whole = {name for name, path in staged.items() if held.get(path) == files[name]["bytes"]}
    # On S3 a staged file stays after it is copied, and the copy's label tells that it arrived.
    doubtful = list(staged.keys() if resumed and folder.is_s3 else staged.keys() - whole)

    def has_arrived(name: str) -> bool:
        if name in whole:
            return size_and_label(folder / name) == (files[name]["bytes"], files[name]["sha256"])
        return belongs(folder / name, files[name])

    arrived = {name for name, found in zip(doubtful, in_parallel(has_arrived, doubtful, 4), strict=True) if found}
    return whole - arrived if whole | arrived == staged.keys() else None


def _fence(staging: Location, earlier_attempts: list[str], check_lock: Callable[[], None]) -> None:
    """Take from every earlier holder of the lock what it had yet to move."""
    rivals = [other for other in staging_folders(staging.parent) if other != staging and has_journal(other)]
    check_lock()  # so none of those is a later holder
    for rival in rivals:
        clear_staging(rival)
    for name in earlier_attempts:
        (staging / name).remove()


def _all_or_stop(action: Callable[[str], None], names: Iterable[str]) -> None:
    """Move files side by side.

    After a failure or Ctrl-C, no move outlives the call, and so the lock: copies under way abort first.
    """
    stop = Event()

    def run(name: str) -> None:
        STOP.set(stop)
        action(name)

    threads = Threads(MOVES_AT_ONCE)
    try:
        for future in [threads.submit(run, name) for name in names]:
            result_of(future)
    finally:
        stop.set()
        threads.shutdown(cancel_futures=True)


def _json(value: Any) -> bytes:
    return json.dumps(value, indent=1).encode() + b"\n"
