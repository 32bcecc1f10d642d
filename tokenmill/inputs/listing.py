"""Find the files that a source's `path` names."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from glob import has_magic, iglob

from tokenmill.concurrency import in_parallel
from tokenmill.errors import TokenmillError
from tokenmill.format.manifest import LATEST, MANIFEST
from tokenmill.inputs.files import check_local_file, is_quick_to_check, may_be_misnamed
from tokenmill.inputs.folders import (
    INFO,
    SPLITS,
    STATE,
    check_not_a_table,
    format_of,
    formats_of,
    left_by_map,
    listed_rows,
    saved_extras,
    stray_files,
    tokenizer_files_among,
)
from tokenmill.inputs.units import ARCHIVES, BUILD, InputFile, Listing, kind_of
from tokenmill.inputs.web import local_identity, look_up, remote_identity
from tokenmill.recipe.model import Input
from tokenmill.storage.location import Location, is_url
from tokenmill.storage.retry import retrying

#: Up to this many local text files are all opened, to see that they are text. Of more, only the doubtful are.
CHECKED_TEXT_FILES = 1000
_ARCHIVE_ENDING = re.compile(r"(\.tar)?\.\w+$", re.IGNORECASE)

Found = dict[str, tuple[int, str]]  # size and identity, by path below a folder


class UnknownFormat(TokenmillError):
    """No name among the files tells its format."""


def _walk(folder: str, prefix: str, ancestors: frozenset[str]) -> Iterator[tuple[str, tuple[int, str]]]:
    """Yield the files below a folder. It follows links, as the Hub's cache is made of them, but not round a loop."""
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
    """List a path or a glob.

    Return its fixed prefix, resolved and as typed; what lies below; and whether it names one file.
    """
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


def _unlisted_arrow_files(root: Location, found: Found) -> set[str]:
    """Find the cache files that `datasets.map` left among a glob's Arrow files, from the notes beside them."""
    by_folder = defaultdict(set)
    for path in found:
        folder, slash, name = path.rpartition("/")
        if name.endswith(".arrow") and folder + slash + INFO not in found:
            by_folder[folder + slash].add(name)

    def unlisted(prefix: str) -> set[str]:
        names = by_folder[prefix]
        if (root / (prefix + INFO)).size() is None:
            return set()
        if (state := (root / (prefix + STATE)).read_if_present()) is None:
            return {prefix + name for name in left_by_map(names)}
        rows = listed_rows(state)
        return {prefix + name for name in names - rows} if names & rows else set()  # else the glob asks for them

    return set().union(*in_parallel(unlisted, list(by_folder))) if by_folder else set()


def _unpacked_archives(kinds: dict[str, str | None]) -> set[str]:
    """Find archives such as `a.zip` beside `a/` or `a.jsonl`: reading both would double every document."""
    if not (archives := [path for path, kind in kinds.items() if kind in ARCHIVES]):
        return set()
    others = [path for path, kind in kinds.items() if kind and kind not in ARCHIVES]
    stems = {path[: cut.start()] for path in others for cut in re.finditer(r"[./]|$", path)}
    return {path for path in archives if _ARCHIVE_ENDING.sub("", path) in stems}


def _input_file(name: str, url: str, state: tuple[int, str], path: str, kind: str, forced: str | None) -> InputFile:
    file = InputFile(name, url, *state, path, kind, kind_of(path)[1])
    return file.with_options(format=forced) if kind in ARCHIVES and forced not in (None, *ARCHIVES) else file


def _by_number(path: str) -> tuple[str, str]:
    """Sort part-2 before part-10."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(40), path), path


def _build_at(root: Location, found: Found, single: bool) -> Location | None:
    """Return the folder of the tokenmill build that a path names, if it names one."""
    if single:
        return root.parent if root.name == MANIFEST and (root.parent / "train.offsets.bin").size() else None
    is_newest = LATEST in found and any(path.endswith("/train.offsets.bin") for path in found)
    return root if is_newest or {MANIFEST, "train.offsets.bin"} <= found.keys() else None


def _list_one(typed: str, given: Input, folder: str, avoid: Sequence[Location], for_training: bool) -> Listing:
    root, shown, found, single = _find(typed, folder)
    if (build := _build_at(root, found, single)) is not None:
        return Listing(
            [InputFile(shown.removesuffix(f"/{root.name}") if single else shown, build.url, 0, "", "", BUILD, None)]
        )
    if given.split and not any(path.endswith(SPLITS) for path in found):
        raise TokenmillError(f"{root} has no splits. Remove split, and point path at the files that you want.")
    if single:
        if not (kind := format_of(root.name, given.format)):
            likely = "tokens" if root.name.endswith((".bin", ".npy", ".ds")) else "jsonl"
            raise UnknownFormat(f"the name {root} does not tell its format. Set format, as in format: {likely}.")
        return Listing([_input_file(shown, root.url, found[""], root.name, kind, given.format)])

    ours = tuple(place.url[len(root.url) + 1 :] for place in avoid if place.url.startswith(root.url + "/"))
    ours = tuple(name + end for name in ours for end in ("/", "-smoke/"))
    extras = saved_extras(str(root), found, lambda path: (root / path).read(), given.split or "train")
    extras |= _unlisted_arrow_files(root, found)
    tokenizers = set() if given.format == "text" else tokenizer_files_among(found)
    paths = [path for path in sorted(found, key=_by_number) if not path.startswith(ours) and path not in tokenizers]
    kinds = formats_of({path: found[path][0] for path in paths}, extras, given.format)
    kinds |= dict.fromkeys(_unpacked_archives(kinds))
    if "parquet" in kinds.values():
        check_not_a_table(root, [path for path, kind in kinds.items() if kind])
    listing = Listing()
    for path, kind in kinds.items():
        name = path if shown == "." else f"{shown}/{path}"
        if kind is None:
            listing.left_out.append(name)
        else:
            listing.files.append(_input_file(name, (root / path).url, found[path], path, kind, given.format))
    if for_training:
        strays = {file: None for own in stray_files(listing.files).values() for file in own}
        listing.files = [file for file in listing.files if file not in strays]
        listing.left_out += [file.name for file in strays]
    if not listing.files:
        hint = f"To read files such as {listing.left_out[0]}, set format." if listing.left_out else "Check path."
        kind_of_error = UnknownFormat if listing.left_out else TokenmillError
        raise kind_of_error(f"no files to read in {Location.of(typed, folder)}. {hint}")
    if any(file.format not in ARCHIVES for file in listing.files):  # then a zip of pictures is no mistake
        listing.files = [f.with_options(beside_data=True) if f.format in ARCHIVES else f for f in listing.files]
    return listing


def _check_heads(files: Collection[InputFile]) -> None:
    """Refuse a misnamed local file before any is tokenized."""
    few = sum(file.format == "text" for file in files) <= CHECKED_TEXT_FILES
    for file in files:
        if is_quick_to_check(file) and (may_be_misnamed(file) or (few and file.format == "text")):
            check_local_file(file)


def list_paths(
    paths: Sequence[str], given: Input, folder: str, avoid: Sequence[Location], for_training: bool = False
) -> Listing:
    """List each path's files in name order, none twice. `avoid` holds our own output and cache.

    With `for_training`, held-out files and scripts beside data are left out of a folder, a glob or an archive.
    """
    listings = [_list_one(path, given, folder, avoid, for_training) for path in paths]
    files = {file.url: file for listing in listings for file in listing.files}
    _check_heads(files.values())
    read = {file.name for file in files.values()}
    marked = [f.with_options(for_training=True) if for_training and f.format in ARCHIVES else f for f in files.values()]
    return Listing(marked, [name for listing in listings for name in listing.left_out if name not in read])
