"""Put a staged build in the place of the one before, without ever showing a mixture."""

import json
from collections.abc import Mapping
from typing import Any

from tokenmill.concurrency import in_parallel
from tokenmill.format.manifest import FORMAT, FORMAT_VERSION, LATEST, MANIFEST, Manifest
from tokenmill.format.output import BUILD_FILE, Output, owned_files
from tokenmill.storage.atomic import TEMPORARY_SUFFIX
from tokenmill.storage.location import Location
from tokenmill.storage.lock import PREFIX as LOCK_PREFIX
from tokenmill.storage.lock import locked
from tokenmill.storage.owner import owner_is_dead


def _json(value: Any) -> bytes:
    return json.dumps(value, indent=1).encode() + b"\n"


def swap_in(output: Output, staged: Mapping[str, Location], manifest: Manifest) -> Location:
    """A failure before the mark leaves the earlier build whole. After it, readers refuse until a rerun."""
    place = output.place(manifest)
    folder = output.root / place if place else output.root
    with locked(output.root) as check_lock:
        output.refuse_foreign_files(folder)
        present = folder.children()
        replaced = set(filter(BUILD_FILE.fullmatch, present)) if output.overwrite else owned_files(folder)
        stale = replaced - {MANIFEST, *staged}
        stale |= {name for name in present if name.startswith((MANIFEST, LOCK_PREFIX)) and _is_abandoned(name)}
        mark = {"format": FORMAT, "format_version": FORMAT_VERSION, "status": "publishing"}

        def swap(name: str) -> None:
            check_lock()
            if name in staged:
                staged[name].move_to(folder / name)
            else:
                (folder / name).remove()

        check_lock()
        (folder / MANIFEST).write(_json(mark | {"files": [*staged, *stale]}))
        in_parallel(swap, [*staged, *stale])
        check_lock()
        (folder / MANIFEST).write(_json(manifest))
        if place:
            (output.root / LATEST).write(_json({"id": manifest["id"], "path": place}))
    return folder


def _is_abandoned(name: str) -> bool:
    return name.endswith(TEMPORARY_SUFFIX) and owner_is_dead(name.removesuffix(TEMPORARY_SUFFIX))
