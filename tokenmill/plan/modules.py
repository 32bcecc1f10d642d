"""Load the user's function of `map` or `score`, with the modules that it imports, apart from any other recipe's."""

import builtins
import hashlib
import importlib
import importlib.util
import inspect
import os
import re
import sys
import sysconfig
import traceback
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from importlib.machinery import PathFinder, SourceFileLoader
from threading import Lock, RLock
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

from tokenmill.concurrency import setting
from tokenmill.digest import library_version
from tokenmill.errors import TokenmillError, redact, suggest
from tokenmill.plan.uses import ABSENT, Uses, changed, state_of
from tokenmill.recipe.load import LoadedRecipe
from tokenmill.storage.location import Location, is_url
from tokenmill.storage.retry import describe

_INSTALLED = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib", "purelib", "platlib"))
_NOT_DATA = (*_INSTALLED, "/proc/", "/sys/", "/dev/", os.path.dirname(os.path.dirname(__file__)) + os.sep)
_RECORDING: ContextVar["UserModules | None"] = ContextVar("recording", default=None)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event in ("open", "os.listdir", "os.scandir") and (modules := _RECORDING.get()):
        path = arguments[0] if arguments[0] is not None else "."
        if not isinstance(path, int):
            writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            modules.note("file" if event == "open" else "folder", os.fsdecode(path), bool(writes))


@cache
def _listen() -> None:
    """Start to note the files that a function opens.

    Only an audit hook sees every file that Python opens. It does nothing outside `recording`.
    """
    sys.addaudithook(_on_event)


@cache
def _distributions(package: str) -> list[str]:
    from importlib.metadata import packages_distributions

    return [package] if library_version(package) != ABSENT else [*packages_distributions().get(package, ())]


def _strings(code: CodeType) -> Iterator[str]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _strings(constant)
        elif isinstance(constant, str) and len(constant) < 1024 and constant.isprintable():
            yield constant


class UserModules:
    def __init__(self, folder: str | None) -> None:
        self._folder, self._prefix, self._lock = folder, f"tokenmill_map_{uuid.uuid4().hex}_", RLock()
        self._search_path = set(sys.path)
        self._modules: dict[str, ModuleType | None] = {}  # None stands for one that is not the user's own
        self._uses: Uses = {}
        self._written: set[str] = set()
        self._builtins = vars(builtins) | {"__import__": self._import}

    @property
    def uses(self) -> Uses:
        """A file that the code writes, such as a log, is no input."""
        return {use: state for use, state in self._uses.copy().items() if use not in self._written}

    @contextmanager
    def recording(self) -> Iterator[None]:
        _listen()
        with setting(_RECORDING, self):
            yield

    def _use(self, use: str) -> None:
        if use not in self._uses:
            with setting(_RECORDING, None):
                self._uses[use] = state_of(use)

    def note(self, kind: str, path: str, writes: bool = False) -> None:
        whole = os.path.abspath(path)
        if writes:
            self._written.add(f"{kind} {whole}")
        elif not (whole + os.sep).startswith(_NOT_DATA) and "__pycache__" not in whole:
            self._use(f"{kind} {whole}")
            if not os.path.isabs(path):
                self._use("working folder")

    def run(self, name: str, path: str, text: bytes, search_path: Sequence[str] | None = None) -> ModuleType:
        """Run a module's text. A package has a `search_path`."""
        module = self._modules[name] = ModuleType(self._prefix + name)
        sys.modules[module.__name__] = module  # a dataclass looks its module up
        vars(module).update(__file__=path, __builtins__=self._builtins)
        module.__package__ = self._prefix + (name.rpartition(".")[0] if search_path is None else name)
        if search_path is not None:
            module.__path__ = list(search_path)
        try:
            code = compile(text, path, "exec", dont_inherit=True)
            for string in _strings(code):  # a native library opens its files unseen
                for file in filter(os.path.isfile, (string, os.path.join(os.path.dirname(path), string))):
                    self.note("file", file)
            exec(code, vars(module))
        except BaseException:
            del self._modules[name], sys.modules[module.__name__]
            raise
        return module

    def _find(self, name: str) -> ModuleType | None:
        """Load the user's own module of this name, from its text: a `.pyc` may be older than a quick edit."""
        outer, _, leaf = name.rpartition(".")
        if outer:
            folders = list(getattr(parent := self._own(outer), "__path__", ()))
        else:
            added = [each for each in sys.path if each not in self._search_path]
            folders = [] if name in sys.stdlib_module_names else list(filter(None, [self._folder, *added]))
        with setting(_RECORDING, None):
            importlib.invalidate_caches()
            spec = PathFinder.find_spec(leaf, folders)
            is_folder = spec and spec.origin is None and (outer or not importlib.util.find_spec(name))
        if spec and (is_folder or isinstance(spec.loader, SourceFileLoader)):
            with open(spec.origin or os.devnull, "rb") as file:
                module = self.run(name, spec.origin or "", file.read(), spec.submodule_search_locations)
            if outer:
                setattr(parent, leaf, module)
            return module
        return None

    def _own(self, name: str) -> ModuleType | None:
        with self._lock:
            if name not in self._modules:
                self._modules[name] = self._find(name)
            return self._modules[name]

    def _note_library(self, package: str) -> None:
        """Note a library that a function imports.

        An installed library is known by its version, and one that is worked on by its files.
        """
        if package in sys.stdlib_module_names or f"library {package}" in self._uses:
            return
        with setting(_RECORDING, None):
            for name in (package, *_distributions(package)):
                self._use(f"library {name}")
        for name, module in sys.modules.copy().items():
            if name.partition(".")[0] == package and (file := getattr(module, "__file__", None)):
                self.note("file", file)

    def _import_module(self, name: str, package: str | None = None) -> Any:
        return self._import(name.lstrip("."), {"__package__": package}, None, ["__name__"], name.startswith("."))

    def _import(self, name: str, scope: Any = None, _: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if level:
            name = importlib.util.resolve_name("." * level + name, scope["__package__"]).removeprefix(self._prefix)
        top = name.partition(".")[0]
        if self._own(top) is None:
            try:
                with setting(_RECORDING, None):
                    library = builtins.__import__(name, fromlist=fromlist)
            finally:
                self._note_library(top)
            if library is importlib:
                return SimpleNamespace(**vars(importlib) | {"import_module": self._import_module})
            return library
        if (module := self._own(name)) is None:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        for inner in fromlist or ():
            if not hasattr(module, inner):
                self._own(f"{name}.{inner}")
        return module if fromlist else self._own(top)


MAX_CODE_BYTES = 4 << 20

_loading = Lock()
_loaded: dict["UserCode", tuple[UserModules, ModuleType]] = {}


@dataclass(frozen=True)
class UserCode:
    name: str  # the file, as the recipe has it
    function: str
    url: str
    text: bytes = field(repr=False)
    key: str = "map"  # of the recipe
    columns: tuple[str, ...] = ()  # passed by name, beside the text

    def __str__(self) -> str:
        return f"{self.name}:{self.function}"

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.text).hexdigest()

    @property
    def key_values(self) -> tuple[Any, ...]:
        """The values that make the cache key. Two copies of one text may import different modules from beside them."""
        return self.sha256, self.function, self.url, self.columns

    @property
    def keywords(self) -> list[str]:
        """The names by which the columns are passed: `meta.url` becomes `meta_url`."""
        return [re.sub(r"\W", "_", column) for column in self.columns]

    def used(self) -> Uses:
        """Return the files and libraries that it has used so far, in this process."""
        return _loaded[self][0].uses if self in _loaded else {}

    def explain(self, error: BaseException) -> str:
        """Describe an exception, with the deepest line of the user's own code that it passed through."""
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

    def load(self) -> tuple[Callable[..., Any], UserModules]:
        try:
            modules, module = self._module()
        except (Exception, SystemExit) as error:
            raise TokenmillError(f"{self.key}: {self.name} cannot be run: {self.explain(error)}.") from None
        if not callable(function := getattr(module, self.function, None)):
            own = [key for key, each in vars(module).items() if getattr(each, "__module__", None) == module.__name__]
            hint = suggest(self.function, own) if own else f"Define {self.function}(text) in it."
            raise TokenmillError(f'{self.key}: {self.name} has no function "{self.function}". {hint}')
        try:
            if inspect.isfunction(function):
                inspect.signature(function).bind("", **dict.fromkeys(self.keywords))
        except TypeError:
            others = f", and then {', '.join(self.keywords)} by name" * bool(self.columns)
            raise TokenmillError(f"{self.key}: {self} must take one argument, the text{others}.") from None
        return function, modules


def find_code(
    key: str, typed: str, loaded: LoadedRecipe, allowed: bool, where_now: Callable[[Location], Location]
) -> UserCode:
    """Read the file that `map` or `score` names, and run none of it."""
    name, _, function = typed.rpartition(":")
    location = where_now(Location.of(name, loaded.folder))
    if not allowed and (loaded.pinned or is_url(loaded.folder) or not location.is_local):
        whose = "a manifest" if loaded.pinned else "a recipe from a URL" if is_url(loaded.folder) else "a URL"
        raise TokenmillError(
            f"{key} would run the code in {location}, on the word of {whose}. If you trust it, pass --allow-code."
        )
    try:
        text = location.read(0, MAX_CODE_BYTES + 1) if location.is_local else location.read()
    except OSError as error:
        raise TokenmillError(f"{key}: cannot read {location}: {describe(error)}. Check its path.") from None
    if len(text) > MAX_CODE_BYTES:
        raise TokenmillError(f"{key}: {location} is above the limit of {MAX_CODE_BYTES >> 20} MiB. Is it a data file?")
    return UserCode(redact(name), function, location.url if location.is_local else str(location), text, key)
