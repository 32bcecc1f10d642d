"""Find the files that a source's `path` names."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from glob import has_magic, iglob

from tokenmill.errors import TokenmillError
from tokenmill.recipe.model import Input
from tokenmill.sources.kinds import kind_of
from tokenmill.sources.origins.identity import local_identity, look_up, remote_identity
from tokenmill.sources.units import InputFile
from tokenmill.storage.location import Location, is_url
from tokenmill.storage.retry import retrying

_MARKERS = re.compile(r"_(success|metadata|common_metadata|started_.*|committed_.*)|thumbs\.db|desktop\.ini")
_NOTES = re.compile(r"(readme|licen[cs]e|notice|copying|changelog)(\.\w+)?")
_DATASET_NOTES = ("state.json", "dataset_info.json", "dataset_dict.json")

Found = dict[str, tuple[int, str]]  # size and identity, by path below a folder


@dataclass
class Listing:
    files: list[InputFile] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    revision: str | None = None


def _hidden(path: str) -> bool:
    *_, name = steps = path.split("/")
    in_hiding = any(step.startswith(".") or step in ("__pycache__", "__MACOSX", "_temporary") for step in steps)
    return in_hiding or not name or bool(_MARKERS.fullmatch(name.lower()))


def _walk(folder: str, prefix: str, ancestors: frozenset[str]) -> Iterator[tuple[str, tuple[int, str]]]:
    """Follows links, as the Hub's own cache is made of them, but not round a loop."""
    if (real := os.path.realpath(folder)) in ancestors:
        return
    for entry in os.scandir(folder):
        if entry.name.startswith("."):
            continue
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", ancestors | {real})
        elif entry.is_file() or entry.is_symlink():
            status = entry.stat()
            yield prefix + entry.name, (status.st_size, local_identity(status))


def _below(folder: Location) -> Found:
    if folder.is_local:
        return dict(_walk(folder.url, "", frozenset()))
    return {path: (info["size"], remote_identity(info)) for path, info in folder.files_below().items()}


def _matching(root: Location, pattern: str) -> Found:
    found: Found = {}
    matches: dict[str, tuple[int, str] | None]
    if root.is_local:
        matches = {p: look_up(root / p) for p in iglob(pattern, root_dir=root.url, recursive=True)}
    else:
        listed = retrying(lambda: root.fs.glob(f"{root.path}/{pattern}", detail=True), f"listing {root}")
        matches = {
            path.removeprefix(root.path + "/"): (info["size"], remote_identity(info))
            if info["type"] == "file"
            else None
            for path, info in listed.items()
        }
    for path, match in matches.items():
        if match is not None:
            found[path] = match
        elif "**" not in pattern:  # `data/*` takes the folders that it matches, whole
            found |= {f"{path.rstrip('/')}/{name}": each for name, each in _below(root / path).items()}
    return found


def _find(typed: str, folder: str) -> tuple[Location, str, Found, bool]:
    """The pattern's fixed prefix, resolved and as typed; what lies below; and whether one file was named."""
    location = Location.of(typed, folder)
    steps = typed.rstrip("/").split("/")
    try:  # a name is taken as typed before it is taken as a glob: `data [v2]/`
        if (single := look_up(location)) is None:
            return location, "/".join(steps), _below(location), False
        return location, str(location) if is_url(typed) else typed, {"": single}, True
    except (FileNotFoundError, NotADirectoryError):
        if not has_magic(typed) or location.is_http:
            raise TokenmillError(f"{location} does not exist. Check path.") from None
    fixed = next(index for index, step in enumerate(steps) if has_magic(step))
    while location.is_local and os.path.isdir(Location.of("/".join(steps[: fixed + 1]), folder).url):
        fixed += 1
    prefix = "/".join(steps[:fixed]) or ("/" if fixed else ".")
    root = Location.of(prefix, folder)
    return root, prefix, _matching(root, "/".join(steps[fixed:])), False


def _saved_dataset_extras(root: Location, found: Found, split: str) -> set[str]:
    """What a `save_to_disk` folder holds besides its rows: other splits, and files that `map` left."""
    extras: set[str] = set()
    for path in found:
        folder, _, name = path.rpartition("/")
        prefix = folder + "/" if folder else ""
        if name == "dataset_dict.json":
            splits = json.loads((root / path).read())["splits"]
            if split not in splits:
                raise TokenmillError(f'{root} has no split "{split}". Set split to one of: {", ".join(splits)}.')
            extras |= {p for p in found if p.startswith(prefix) and not p.startswith(f"{prefix}{split}/")}
        elif name == "state.json" and prefix + "dataset_info.json" in found:
            rows = {prefix + each["filename"] for each in json.loads((root / path).read())["_data_files"]}
            if missing := sorted(rows - found.keys()):
                raise TokenmillError(f"{root / missing[0]} is missing, though {root / path} lists it.")
            extras |= {p for p in found if p.startswith(prefix) and p not in rows}
    return extras


def _list_one(typed: str, given: Input, folder: str, avoid: Sequence[Location]) -> Listing:
    root, shown, found, single = _find(typed, folder)
    if given.split and not any(path.endswith("dataset_dict.json") for path in found):
        raise TokenmillError(f"{root} has no splits. Remove split, and point path at the files that you want.")
    if single:
        kind, compression = kind_of(root.name)
        if not (kind := given.format or kind):
            raise TokenmillError(f"the name {root} does not tell its format. Set format, as in format: jsonl.")
        return Listing([InputFile(shown, root.url, *found[""], root.name, kind, compression)])

    ours = tuple(place.url[len(root.url) + 1 :] for place in avoid if place.url.startswith(root.url + "/"))
    ours = tuple(name + end for name in ours for end in ("/", "-smoke/"))
    kinds = {path: kind_of(path) for path in sorted(found) if not _hidden(path) and not path.startswith(ours)}
    extras = _saved_dataset_extras(root, found, given.split or "train")
    formats = {given.format or kind for kind, _ in kinds.values()}
    tables = bool(formats - {"text", None})
    listing = Listing()
    for path, (kind, compression) in kinds.items():
        name, leaf = path if shown == "." else f"{shown}/{path}", path.rpartition("/")[2].lower()
        kind = given.format or kind
        if path in extras and leaf in _DATASET_NOTES:
            continue
        if kind is None or path in extras or (tables and _NOTES.fullmatch(leaf)):
            listing.left_out.append(name)
        else:
            listing.files.append(InputFile(name, (root / path).url, *found[path], path, kind, compression))
    if not listing.files:
        hint = f"To read files such as {listing.left_out[0]}, set format." if listing.left_out else "Check path."
        raise TokenmillError(f"no files to read in {Location.of(typed, folder)}. {hint}")
    return listing


def list_paths(paths: Sequence[str], given: Input, folder: str, avoid: Sequence[Location]) -> Listing:
    """Each path's files in name order, none twice. `avoid` holds our own output and cache."""
    listings = [_list_one(path, given, folder, avoid) for path in paths]
    files = {file.url: file for listing in listings for file in listing.files}
    return Listing(list(files.values()), [name for listing in listings for name in listing.left_out])
