"""Find a tokenizer.json and the files beside it. A file is absent only when its storage says so."""

import json
import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tokenmill.digest import digest
from tokenmill.errors import BUGS, TokenmillError, TransientError
from tokenmill.recipe.model import TokenizerChoice
from tokenmill.storage.location import Location, home, is_url
from tokenmill.storage.retry import causes, describe, http_status, is_transient

log = logging.getLogger("tokenmill")

FILE = "tokenizer.json"
CONFIG, SPECIAL_MAP, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
CONVERT = (
    "Write one with transformers: AutoTokenizer.from_pretrained(FOLDER_OR_NAME).save_pretrained('tokenizer'), "
    "and set tokenizer to that folder."
)
_HUB_NAME = re.compile(r"[\w-][\w.-]*(/[\w-][\w.-]*)?")
_TIKTOKEN = re.compile(r"tiktoken[:/].*|.*\.tiktoken|(r|p|cl|o)\d+k_[a-z]+|gpt-?(3\.5|4|5)[\w.-]*", re.IGNORECASE)
_SENTENCEPIECE = re.compile(r"\.(model(\.v\d+)?|spm)$", re.IGNORECASE)


def not_a_tokenizer(name: str) -> TokenmillError:
    if _TIKTOKEN.fullmatch(name):
        return TokenmillError(
            f'"{name}" is a tiktoken encoding, and a build needs a {FILE}. For r50k_base, set tokenizer: '
            "openai-community/gpt2. Convert another with transformers.integrations.tiktoken.convert_tiktoken_to_fast"
            "(ENCODING, 'tokenizer'), and set tokenizer to that folder."
        )
    kind = "is a SentencePiece or tiktoken model, not" if _SENTENCEPIECE.search(name) else "is not"
    return TokenmillError(f"{name} {kind} a {FILE} of the `tokenizers` library. {CONVERT}")


def _downloaded(repo: str, name: str, revision: str | None) -> Any:
    """Return the file's path in the Hub's cache, None if it was never asked for, or a mark that there is none."""
    from huggingface_hub import try_to_load_from_cache

    return try_to_load_from_cache(repo, name, revision=revision)


def _absence_mark(repo: str, commit: str, name: str) -> Location:
    from huggingface_hub.constants import HF_HUB_CACHE

    return home() / f"absent/{digest(HF_HUB_CACHE, repo, commit, name)}"


def _is_offline() -> bool:
    from huggingface_hub.constants import HF_HUB_OFFLINE

    return HF_HUB_OFFLINE


def _cannot_get(repo: str, name: str, error: Exception) -> TokenmillError:
    advice = "Check the name or path, and HF_TOKEN for a gated model. Offline, use the built-in tokenizer: bytes."
    if name not in (FILE, CONFIG):
        advice = "It may name the EOS or add tokens. Run again, or set HF_HUB_OFFLINE=1 to go by what is downloaded."
    elif name == FILE and http_status(error) == 404:
        advice += f" If the model has no {FILE}: {CONVERT}"
    kind = TransientError if is_transient(error) and not _is_offline() else TokenmillError
    return kind(f'cannot get {name} of the tokenizer "{repo}" from the Hub: {describe(error)}. {advice}')


def _hub_file(repo: str, commit: str, name: str) -> bytes | None:
    """Return a file of a model, or None if it has none. The Hub is asked once."""
    absent = _absence_mark(repo, commit, name)
    if isinstance(path := _downloaded(repo, name, commit), str):
        return Location(path).read()
    if path or absent.size() is not None:
        return None
    if _is_offline() and name != CONFIG:
        log.info('%s of the tokenizer "%s" was never downloaded, and the Hub is off.', name, repo)
        return None
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

    try:
        return Location(hf_hub_download(repo, name, revision=commit)).read()
    except Exception as error:
        if http_status(error) != 404:
            raise _cannot_get(repo, name, error) from None
        if not any(isinstance(cause, RepositoryNotFoundError | RevisionNotFoundError) for cause in causes(error)):
            with suppress(OSError):  # the client leaves its own mark only on headers that a mirror may drop
                absent.write(b"")
        return None


@dataclass(frozen=True)
class TokenizerFiles:
    location: Location  # of the tokenizer.json
    repo: str | None = None
    eos_is_named: bool = False

    @property
    def revision(self) -> str | None:
        return self.location.parent.name if self.repo else None

    def definition(self) -> bytes:
        try:
            return self.location.read()
        except (TokenmillError, *BUGS):
            raise
        except Exception as error:
            folder = self.location.parent
            if isinstance(error, FileNotFoundError) and folder.is_local and _holds_another_kind(folder):
                raise TokenmillError(f"{folder} holds a tokenizer, but no {FILE}. {CONVERT}") from None
            raise TokenmillError(
                f"cannot read the tokenizer {self.location}: {describe(error)}. Check its path."
            ) from None

    def beside(self, name: str) -> bytes | None:
        """A config describes the tokenizer.json in its folder, and no other file that happens to lie there."""
        if self.repo:
            return _hub_file(self.repo, self.location.parent.name, name)
        if not self.location.url.endswith(f"/{FILE}"):  # nor does a signature open another file
            return None
        try:
            return (self.location.parent / name).read_if_present()
        except (TokenmillError, *BUGS):
            raise
        except Exception as error:
            # A bucket that may not be listed refuses a missing file too.
            if self.eos_is_named and http_status(error) in (401, 403):
                return None
            raise TokenmillError(
                f"cannot read {self.location.parent / name}: {describe(error)}. It may name the EOS or add tokens. "
                "Give access to it, or set eos if there is no such file."
            ) from None

    def settings(self, name: str) -> dict[str, Any]:
        try:
            parsed = json.loads(self.beside(name) or b"{}")
            if not isinstance(parsed, dict):
                raise ValueError("it holds no object")
        except ValueError as error:
            raise TokenmillError(
                f"{self.location.parent / name} is not valid JSON: {error}. Fix it, or remove it and set eos."
            ) from None
        return parsed


def _holds_another_kind(folder: Location) -> bool:
    names = folder.children() if os.path.isdir(folder.url) else {}
    return any(_SENTENCEPIECE.search(name) or name.endswith((".tiktoken", "vocab.json", "vocab.txt")) for name in names)


def _from_hub(choice: TokenizerChoice) -> Location:
    """A tokenizer that has been downloaded is used without a request, so builds work offline and stay the same."""
    if isinstance(path := _downloaded(choice.path, FILE, choice.revision), str):
        commit = Location(path).parent.name
        if _downloaded(choice.path, CONFIG, commit) or _absence_mark(choice.path, commit, CONFIG).size() is not None:
            return Location(path)
    from huggingface_hub import hf_hub_download

    try:
        location = Location(hf_hub_download(choice.path, FILE, revision=choice.revision))
    except Exception as error:
        raise _cannot_get(choice.path, FILE, error) from None
    for name in (SPECIAL_MAP, ADDED, CONFIG):  # the config last, so that it stands for a whole download
        _hub_file(choice.path, location.parent.name, name)
    return location


def locate(choice: TokenizerChoice, folder: str) -> TokenizerFiles:
    location, eos_is_named = Location.of(choice.path, folder), not isinstance(choice.eos, bool | None)
    is_file, in_folder = os.path.isfile(location.url), os.path.isfile((location / FILE).url)
    if is_file or location.name.lower().endswith(".json"):
        return TokenizerFiles(location, None, eos_is_named)
    if not in_folder and (_TIKTOKEN.fullmatch(choice.path) or _SENTENCEPIECE.search(location.name)):
        raise not_a_tokenizer(choice.path)
    if in_folder or is_url(choice.path) or not _HUB_NAME.fullmatch(choice.path) or _holds_another_kind(location):
        return TokenizerFiles(location / FILE, None, eos_is_named)
    return TokenizerFiles(_from_hub(choice), choice.path)
