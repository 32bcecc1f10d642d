"""What must hold after a fault, judged by the files and by the Loader against builds made with no fault."""

import json
import threading
from collections import Counter
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill import TokenmillError
from tokenmill.loader import Loader
from tokenmill.storage.location import Location

#: It holds the time of the build.
_UNSTEADY = "report.html"


class Violation(Exception):
    """A promise of docs/building.md was broken."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Violation(otherwise)


@dataclass(frozen=True)
class CleanBuild:
    id: str
    files: dict[str, bytes]
    train: np.ndarray
    row_tokens: int | None

    @staticmethod
    def at(folder: Path) -> "CleanBuild":
        manifest = json.loads((folder / "manifest.json").read_bytes())
        files = {name: (folder / name).read_bytes() for name in manifest["files"] if name != _UNSTEADY}
        train = b"".join(files[shard["file"]] for shard in manifest["splits"]["train"]["shards"])
        rows = manifest["packing"] and manifest["packing"]["row_tokens"]
        return CleanBuild(manifest["id"], files, np.frombuffer(train, manifest["dtype"]), rows)


def read_through(url: str, builds: list[CleanBuild]) -> CleanBuild | None:
    """The build that a loader serves, or None for a refusal. What came before a refusal must be of one build too."""
    seq_len = builds[0].row_tokens or 128
    rows, served, whole = max(len(builds[0].train) // seq_len // 8, 1), [], False
    try:
        with Loader(url, batch_size=rows, seq_len=seq_len, order="sequential", rank=0, world_size=1) as loader:
            for x, _ in loader:
                served.append(x.ravel())
        whole = True
    except TokenmillError:
        if not served:
            return None
    tokens = np.concatenate(served)
    matches = [build for build in builds if np.array_equal(build.train[: len(tokens)], tokens)]
    require(matches, "a loader served tokens that are those of no one build")
    return matches[0] if whole else None


class SteadyReader(threading.Thread):
    """A training job that opens the output again and again, whatever is happening to it."""

    def __init__(self, url: str, builds: list[CleanBuild], rest_seconds: float) -> None:
        super().__init__(daemon=True)
        self._url, self._builds, self._rest_seconds = url, builds, rest_seconds
        self._over, self._error = threading.Event(), None
        self.passes: Counter[str] = Counter()

    def run(self) -> None:
        try:
            while not self._over.wait(self._rest_seconds):
                self.passes["whole" if read_through(self._url, self._builds) else "refused"] += 1
        except Exception as error:
            self._error = error

    def check(self) -> None:
        if self._error:
            raise self._error

    def stop(self) -> None:
        self._over.set()
        self.join()


def _newest(root: Location) -> tuple[Location, dict[str, Any]]:
    latest = (root / "latest.json").read_if_present()
    folder = root / json.loads(latest)["path"] if latest else root
    manifest = (folder / "manifest.json").read_if_present()
    require(manifest, "the output has no manifest any more")
    return folder, json.loads(manifest)


def check_files(root: Location, builds: list[CleanBuild], may_lack_a_file: bool = False) -> CleanBuild | None:
    """The build that a tool with no checks of its own would read, or None if the manifest tells it not to."""
    folder, manifest = _newest(root)
    if manifest["status"] != "complete":
        return None
    build = next((build for build in builds if build.id == manifest["id"]), None)
    require(build, f"the manifest is that of {manifest['id']}, which no clean run gives")
    require(build.files.keys() == manifest["files"].keys() - {_UNSTEADY}, "the manifest lists other files")
    found = {name: (folder / name).read_if_present() for name in build.files}
    wrong = [name for name, data in found.items() if data not in (None, build.files[name])]
    require(not wrong, f"under a complete manifest, these are not the clean run's bytes: {wrong}")
    missing = [name for name, data in found.items() if data is None]
    require(may_lack_a_file or not missing, f"under a complete manifest, these are missing: {missing}")
    return None if missing else build


def _names_below(folder: Location) -> list[str]:
    if folder.is_local:
        paths = Path(folder.url).rglob("*")
        return [str(path.relative_to(folder.url)) for path in paths if path.is_file() or path.name.startswith(".")]
    return list(folder.files_below())


def check_nothing_is_left(root: Location, cache: Location, home: Location) -> None:
    names = set(_names_below(root)) - {"latest.json"}
    for manifest in [name for name in names if name.endswith("manifest.json") and not name.startswith(".")]:
        place = manifest.removesuffix("manifest.json")
        names -= {manifest, *(place + name for name in json.loads((root / manifest).read())["files"])}
    temporary = [name for name in _names_below(cache) if name.endswith(".tmp")]
    left = list(chain(names, temporary, _names_below(home / "scratch")))
    if root.is_s3:
        bucket, key, _ = root.fs.split_path(root.parent.path)
        uploads = root.fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=f"{key}/").get("Uploads", [])
        left += [f"an upload to {upload['Key']}" for upload in uploads]
    require(not left, f"a rerun left behind: {left}")
