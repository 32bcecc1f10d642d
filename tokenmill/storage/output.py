"""Where a build goes, and how it replaces the one before without ever showing a mixture."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from tokenmill.concurrency import in_parallel
from tokenmill.errors import TokenmillError
from tokenmill.manifest import FORMAT, FORMAT_VERSION, LATEST, MANIFEST, Manifest, parse_manifest
from tokenmill.storage.location import TEMPORARY_SUFFIX, Location
from tokenmill.storage.lock import PREFIX as LOCK_PREFIX
from tokenmill.storage.lock import locked
from tokenmill.storage.owner import owner_is_dead

_PLACEHOLDER = re.compile(r"\{(date|id)\}")
_BUILD_FILE = re.compile(
    r"(train|val|test)(-\d+\.bin|\.(bin|offsets\.bin|docs\.parquet|pieces\.bin|piece_order\.bin))"
    r"|tokenizer\.json|report\.html|manifest\.json"
)


def _owned(folder: Location) -> set[str]:
    """The files that a tokenmill build, finished or not, has put in the folder."""
    with suppress(ValueError, KeyError, TypeError):
        manifest = json.loads((folder / MANIFEST).read_if_present() or b"")
        if manifest["format"] == FORMAT and manifest["format_version"] <= FORMAT_VERSION:
            return {MANIFEST, *filter(_BUILD_FILE.fullmatch, manifest["files"])}
    return set()


def _json(value: Any) -> bytes:
    return json.dumps(value, indent=1).encode() + b"\n"


@dataclass(frozen=True)
class Output:
    root: Location
    pattern: str  # below the root, with placeholders; empty when the root is the build
    overwrite: bool

    @staticmethod
    def of(typed: str, folder: str, overwrite: bool, smoke: bool) -> "Output":
        if unknown := re.search(r"\{[^}]*\}", _PLACEHOLDER.sub("", typed)):
            raise TokenmillError(f"output has the placeholder {unknown[0]}; there are only {{date}} and {{id}}.")
        steps = typed.rstrip("/").split("/")
        fixed = next((index for index, step in enumerate(steps) if _PLACEHOLDER.search(step)), len(steps))
        root = Location.of("/".join(steps[:fixed]) or ("/" if fixed else "."), folder)
        pattern = "/".join(steps[fixed:])
        if smoke:
            inside = pattern or (not root.is_local and root.url.count("/") == 2)  # a bucket has no neighbour
            root, pattern = root / "smoke" if inside else Location(root.url + "-smoke"), ""
        return Output(root, pattern, overwrite)

    def __str__(self) -> str:
        return str(self.root / self.pattern if self.pattern else self.root)

    def _place(self, manifest: Manifest) -> str:
        date = datetime.fromisoformat(manifest["created"]).date().isoformat()
        return self.pattern.replace("{date}", date).replace("{id}", manifest["id"])

    def current(self) -> tuple[Location, Manifest] | None:
        """The newest build here, if it is finished and has all its files."""
        with suppress(TokenmillError, OSError, ValueError, KeyError):
            place = json.loads((self.root / LATEST).read())["path"] if self.pattern else ""
            folder = self.root / place if place else self.root
            manifest = parse_manifest((folder / MANIFEST).read(), str(folder))
            sizes = folder.children()
            whole = all(sizes.get(name) == file["bytes"] for name, file in manifest["files"].items())
            if whole and place == self._place(manifest):
                return folder, manifest
        return None

    def refuse_foreign_files(self, folder: Location) -> None:
        def foreign() -> set[str]:
            return set(filter(_BUILD_FILE.fullmatch, folder.children())) - _owned(folder)

        # Asked twice, since another build may publish between the listing and the manifest.
        if not self.overwrite and foreign() and (names := sorted(foreign())):
            raise TokenmillError(
                f"{folder} holds {', '.join(names[:5])}, which no tokenmill build wrote. "
                "Choose another output, or pass --overwrite to replace them."
            )

    def publish(self, staged: Mapping[str, Location], manifest: Manifest) -> Location:
        """A failure before the mark leaves the earlier build whole. After it, readers refuse until a rerun."""
        place = self._place(manifest)
        folder = self.root / place if place else self.root
        with locked(self.root) as check_lock:
            self.refuse_foreign_files(folder)
            present = folder.children()
            replaced = set(filter(_BUILD_FILE.fullmatch, present)) if self.overwrite else _owned(folder)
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
                (self.root / LATEST).write(_json({"id": manifest["id"], "path": place}))
        return folder


def _is_abandoned(name: str) -> bool:
    return name.endswith(TEMPORARY_SUFFIX) and owner_is_dead(name.removesuffix(TEMPORARY_SUFFIX))
