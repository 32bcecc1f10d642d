"""Files beside the data that workers need whole: a list of domains, or a fastText model."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from shutil import copyfileobj
from typing import IO, Any

from tokenmill.digest import digest
from tokenmill.errors import TokenmillError, redact, suggest
from tokenmill.inputs.stored import open_bytes
from tokenmill.inputs.units import InputFile
from tokenmill.inputs.web import look_up
from tokenmill.plan.uses import state_of
from tokenmill.storage.location import Location, home
from tokenmill.storage.sync import replacing
from tokenmill.storage.writer import staged

COPY_BYTES = 16 << 20
_HUB_FILE = re.compile(r"(?:hf://)?(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:/(?P<file>.+))?")


def kept_at(cache: Location, key: str) -> Location:
    """Return the place of a derived file, where `cache prune` finds it."""
    return cache / f"parts/{key[:2]}/{key}.sidecar"


def _open(location: Location) -> IO[bytes]:
    size, identity = look_up(location) or (0, "")
    return open_bytes(InputFile(str(location), location.url, size, identity, "", "", None), [(0, size)])


def _download(location: Location, copy: Location) -> None:
    with _open(location) as stored, replacing(copy.url, durable=False) as aside, open(aside, "wb") as target:
        copyfileobj(stored, target, COPY_BYTES)


def upload(path: str, to: Location) -> None:
    with open(path, "rb") as file:
        staged(to, iter(lambda: file.read(COPY_BYTES), b""), os.path.getsize(path))


@dataclass(frozen=True)
class SideFile:
    """A file that is known by its content. The cache carries it to other machines."""

    hash: str
    name: str = field(compare=False)
    path: str = field(compare=False)  # on the builder
    cache: Location = field(compare=False)

    def _is_at(self, path: str) -> bool:
        return state_of(f"file {path}") == self.hash

    def share(self) -> None:
        if (shared := kept_at(self.cache, self.hash)).size() != os.path.getsize(self.path):
            upload(self.path, shared)

    def local_path(self) -> str:
        if self._is_at(self.path):
            return self.path
        copy, shared = kept_at(home(), self.hash), kept_at(self.cache, self.hash)
        if not self._is_at(copy.url) and shared.size() is not None:
            _download(shared, copy)
        if not self._is_at(copy.url):
            raise TokenmillError(f"{self.name} has changed or gone since the build began. Run the build again.")
        return copy.url


def side_file(location: Location, cache: Location) -> SideFile:
    """Hash a file. A remote one is downloaded once for each version of it."""
    try:
        found = look_up(location)
    except FileNotFoundError:
        found = None
    if found is None:
        raise TokenmillError(f"there is no file {location}. Check its path.")
    local = location if location.is_local else kept_at(home(), digest(redact(location.url), found))
    if local.size() is None:
        _download(location, local)
    return SideFile(state_of(f"file {local.url}"), str(location), local.url, cache)


def model_file(typed: str, revision: str | None, location: Location, cache: Location) -> SideFile:
    """Find a model as a file or, failing that, on the Hub. A downloaded one is used without a request."""
    on_hub = _HUB_FILE.fullmatch(typed)
    is_path = typed.endswith((".bin", ".ftz")) and on_hub and not on_hub["file"]
    if not on_hub or is_path or os.path.exists(location.url):
        return side_file(location, cache)
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repo, name = on_hub["repo"], on_hub["file"] or "model.bin"
    if not isinstance(path := try_to_load_from_cache(repo, name, revision=revision), str):
        path = hf_hub_download(repo, name, revision=revision)
    return SideFile(state_of(f"file {path}"), typed, path, cache)


FASTTEXT = "fasttext-community"
LABEL = "__label__"
GOOD, BAD = "good", "bad"


def as_line(text: str) -> str:
    """Put a text on one line, with no word that fastText would take for a label or for the line's end."""
    return " ".join(text.replace("\0", " ").split()).replace(LABEL, "_label_").replace("</s>", "<_s>")


@lru_cache(2)
def _model(file: SideFile) -> Any:
    import fasttext

    try:
        return fasttext.load_model(file.local_path())
    except ValueError:
        raise TokenmillError(f"score: {file.name} is no fastText model. Name its .bin or .ftz file.") from None


def _label(file: SideFile, typed: str | None) -> str:
    labels = {each.removeprefix(LABEL): each for each in _model(file).get_labels()}
    if (wanted := (typed or GOOD).removeprefix(LABEL)) not in labels:
        lack = f'has no label "{typed}"' if typed else "needs the label whose probability is the score"
        raise TokenmillError(f"score: {file.name} {lack}. {suggest(wanted, list(labels)[:200])}")
    return labels[wanted]


def check_model(file: SideFile, label: str | None) -> None:
    _label(file, label)
    _model.cache_clear()  # the workers load their own


def probabilities(file: SideFile, label: str | None, texts: Iterable[str]) -> list[float]:
    model, wanted = _model(file), _label(file, label)
    predictions = (dict(zip(*model.predict(as_line(text), k=-1), strict=True)) for text in texts)
    return [min(each.get(wanted, 0.0), 1.0) for each in predictions]
