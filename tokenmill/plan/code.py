"""The user's function that `map` names. Its text travels with each job, so a worker needs no copy of the file."""

import hashlib
import inspect
import os
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from threading import Lock
from types import ModuleType
from typing import Any

from tokenmill.errors import TokenmillError, suggest
from tokenmill.plan.modules import UserModules
from tokenmill.plan.uses import Uses, changed
from tokenmill.recipe.load import Loaded
from tokenmill.storage.location import Location, is_url
from tokenmill.storage.retry import describe

MAX_CODE_BYTES = 4 << 20

_loading = Lock()
_loaded: dict["UserCode", tuple[UserModules, ModuleType]] = {}


@dataclass(frozen=True)
class UserCode:
    name: str  # the file, as the recipe has it
    function: str
    url: str
    text: bytes = field(repr=False)

    def __str__(self) -> str:
        return f"{self.name}:{self.function}"

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.text).hexdigest()

    @property
    def key_values(self) -> tuple[Any, ...]:
        """Two copies of one text may import different modules from beside them."""
        return self.sha256, self.function, self.url

    def used(self) -> Uses:
        """Return the files and libraries that it has used so far, in this process."""
        return _loaded[self][0].uses if self in _loaded else {}

    def explain(self, error: BaseException) -> str:
        """The exception, and the deepest line of the user's own that it passed through."""
        numbers = [line for frame, line in traceback.walk_tb(error.__traceback__) if self._owns(frame)]
        said = str(error)[:300]
        if isinstance(error, SyntaxError) and not numbers and error.lineno:
            numbers, said = [error.lineno], error.msg
        what = f"{type(error).__name__}: {said}".removesuffix(": ")
        if not numbers:
            return what
        line = b"".join(self.text.splitlines()[numbers[-1] - 1 : numbers[-1]]).decode(errors="replace").strip()
        return f"{what} ({self.name}, line {numbers[-1]}: {line[:200]})"

    def _owns(self, frame: Any) -> bool:
        return frame.f_code.co_filename == self.url

    def _module(self) -> tuple[UserModules, ModuleType]:
        """Run the file once in each process, and again when something that it used has changed."""
        with _loading:
            if self not in _loaded or changed(self.used()):
                modules = UserModules(None if is_url(self.url) else os.path.dirname(self.url))
                with modules.recording():
                    _loaded[self] = modules, modules.run("", self.url, self.text)
            return _loaded[self]

    def load(self) -> tuple[Callable[[str], Any], UserModules]:
        try:
            modules, module = self._module()
        except (Exception, SystemExit) as error:
            raise TokenmillError(f"map: {self.name} cannot be run: {self.explain(error)}.") from None
        if not callable(function := getattr(module, self.function, None)):
            own = [key for key, each in vars(module).items() if getattr(each, "__module__", None) == module.__name__]
            hint = suggest(self.function, own) if own else f"Define {self.function}(text) in it."
            raise TokenmillError(f'map: {self.name} has no function "{self.function}". {hint}')
        try:
            if inspect.isfunction(function):
                inspect.signature(function).bind("")
        except TypeError:
            raise TokenmillError(f"map: {self} must take one argument, the text.") from None
        return function, modules


def find_code(typed: str, loaded: Loaded, allowed: bool, where_now: Callable[[Location], Location]) -> UserCode:
    """Reads the file, and runs none of it."""
    name, _, function = typed.rpartition(":")
    location = where_now(Location.of(name, loaded.folder))
    if not allowed and (loaded.pinned or is_url(loaded.folder) or not location.is_local):
        whose = "a manifest" if loaded.pinned else "a recipe from a URL" if is_url(loaded.folder) else "a URL"
        raise TokenmillError(
            f"map would run the code in {location}, on the word of {whose}. If you trust it, pass --allow-code."
        )
    try:
        text = location.read(0, MAX_CODE_BYTES + 1) if location.is_local else location.read()
    except OSError as error:
        raise TokenmillError(f"map: cannot read {location}: {describe(error)}. Check its path.") from None
    if len(text) > MAX_CODE_BYTES:
        raise TokenmillError(f"map: {location} is above the limit of {MAX_CODE_BYTES >> 20} MiB. Is it a data file?")
    return UserCode(name, function, location.url if location.is_local else str(location), text)
