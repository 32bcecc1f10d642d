"""Save and load a training state as one safetensors file, with no pickle.

The file's metadata holds the structure as JSON. There, None, booleans, integers and strings stand for
themselves, and everything else is an object whose one key names its kind.
"""

import json
import os
import sys
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.format.files import resolve
from tokenmill.loader.delivery import find_device
from tokenmill.storage.location import Location, is_url
from tokenmill.storage.sync import replacing


def local_path(path: str | os.PathLike[str]) -> str:
    if is_url(target := resolve(path)):
        raise TokenmillError(f"{target} is a URL. Give a path on disk, and copy the file to or from there.")
    return target


@contextmanager
def saving(path: str | os.PathLike[str]) -> Iterator[str]:
    target = local_path(path)
    try:
        with replacing(target, durable=True) as aside:
            yield aside
    except OSError as error:
        raise TokenmillError(f"cannot write {target}: {error.strerror or error}.") from None


CHECKPOINT_VERSION = 1
MOST_HEADER_BYTES = 100_000_000  # as in safetensors
_VERSION_KEY, _TREE_KEY = "tokenmill_checkpoint", "tree"
_MAPPINGS = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_MALFORMED = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError)
_NUMPY_DTYPES = {"bool", "float16", "float32", "float64"}
_NUMPY_DTYPES |= {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}


@contextmanager
def _needing_packages() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        package = (error.name or "safetensors").partition(".")[0]
        raise TokenmillError(f"this checkpoint needs {package}: pip install {package}") from None


def _refuse(path: str, what: str) -> TokenmillError:
    return TokenmillError(
        f"cannot save {path}: {what}. A state may hold dicts with string or integer keys, lists, tuples, "
        "None, booleans, numbers, strings, dense tensors and NumPy arrays."
    )


class _Flattener:
    def __init__(self) -> None:
        self.arrays: dict[str, Any] = {}
        self._torch = sys.modules.get("torch")
        self._names: dict[Any, str] = {}  # of the memory already stored
        self._storages: set[int] = set()
        self._storable: set[Any] = set()  # dtypes
        self._open: set[int] = set()  # the containers above this value

    def flatten(self, value: Any, keys: tuple[Any, ...] = ()) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return {"float": value.hex()}  # exact, and JSON has no infinity
        path = "state" + "".join(f"[{key!r}]" for key in keys)
        if self._torch and kind in (self._torch.Tensor, self._torch.nn.Parameter):
            return {"tensor": self._tensor(value, keys, path)}
        if kind is np.ndarray or isinstance(value, np.generic):
            if value.dtype.name not in _NUMPY_DTYPES:
                raise _refuse(path, f"it has the dtype {value.dtype}")
            copy = np.array(value, value.dtype.name, order="C")
            return {"array" if kind is np.ndarray else "scalar": self._store(id(value), keys, copy)}
        if kind not in (list, tuple, *_MAPPINGS.values()):
            raise _refuse(path, f"it is a {kind.__module__}.{kind.__qualname__}".replace("builtins.", ""))
        if id(value) in self._open:
            raise _refuse(path, "it contains itself")
        self._open.add(id(value))
        if kind in (list, tuple):
            node = {kind.__name__: [self.flatten(item, (*keys, i)) for i, item in enumerate(value)]}
        else:
            node = self._mapping(value, keys, path)
        self._open.remove(id(value))
        return node

    def _mapping(self, value: Any, keys: tuple[Any, ...], path: str) -> dict[str, Any]:
        for key in value:
            if type(key) not in (str, int):
                raise _refuse(f"{path}[{key!r}]", f"its key is a {type(key).__name__}")
        name = next(name for name, kind in _MAPPINGS.items() if kind is type(value))
        node: dict[str, Any] = {name: [[key, self.flatten(item, (*keys, key))] for key, item in value.items()]}
        if hasattr(value, "_metadata"):  # a module's state_dict keeps its layers' versions here
            node = {"with_metadata": [node, self.flatten(value._metadata, (*keys, "_metadata"))]}
        return node

    def _tensor(self, tensor: Any, keys: tuple[Any, ...], path: str) -> str:
        from safetensors.torch import save

        assert self._torch is not None
        if tensor.layout != self._torch.strided or tensor.is_quantized or tensor.is_nested or tensor.is_meta:
            raise _refuse(path, "it is a sparse, quantized, nested or meta tensor")
        if tensor.dtype not in self._storable:
            try:
                save({"probe": self._torch.empty(1, dtype=tensor.dtype, device="cpu")})
            except Exception:  # the type of the error varies with the version
                raise _refuse(path, f"safetensors has no {tensor.dtype}") from None
            self._storable.add(tensor.dtype)
        view = (tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
        memory = (tensor.device, tensor.data_ptr() or id(tensor), *view)
        if memory in self._names:
            return self._names[memory]
        dense = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
        storage = dense.untyped_storage().data_ptr()
        if storage in self._storages:  # safetensors refuses tensors that overlap
            dense = dense.clone()
        self._storages.add(storage)
        return self._store(memory, keys, dense)

    def _store(self, memory: Any, keys: tuple[Any, ...], array: Any) -> str:
        if memory not in self._names:
            name = ".".join(map(str, keys)).encode(errors="replace").decode() or "state"
            while name in self.arrays or name == "__metadata__":
                name += "+"
            self._names[memory], self.arrays[name] = name, array
        return self._names[memory]


def save_state(state: Any, path: str | os.PathLike[str]) -> None:
    """Write a nested state to one safetensors file. A crash leaves the earlier file whole."""
    if not isinstance(path, str | os.PathLike):
        raise TokenmillError("the path comes last, as in torch.save: save_state(state, path).")
    with _needing_packages():
        import safetensors.numpy

        flattener = _Flattener()
        metadata = {_VERSION_KEY: str(CHECKPOINT_VERSION), _TREE_KEY: json.dumps(flattener.flatten(state))}
        arrays, save_file = flattener.arrays, safetensors.numpy.save_file
        if not all(isinstance(array, np.ndarray) for array in arrays.values()):
            import torch
            from safetensors.torch import save_file  # type: ignore[assignment,no-redef]

            arrays = {n: torch.from_numpy(a) if isinstance(a, np.ndarray) else a for n, a in arrays.items()}
    with saving(path) as aside:
        try:
            save_file(arrays, aside, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from None


def load_state(path: str | os.PathLike[str], map_location: Any = None) -> Any:
    """Read what `save_state` wrote. Tensors go to the device `map_location`, by default the CPU."""
    path = local_path(path)
    if not os.path.isfile(path):
        raise TokenmillError(f"there is no checkpoint at {path}.")
    device = find_device(map_location)
    with _needing_packages():
        from safetensors import SafetensorError, safe_open

        try:
            with safe_open(path, "np") as file:
                tree = _tree(file.metadata(), path)
                if '{"tensor": ' not in tree:
                    return _restore(json.loads(tree), file, device, {})
            import torch  # noqa: F401  (so that its absence is reported by name)

            with safe_open(path, "pt") as file:
                return _restore(json.loads(_tree(file.metadata(), path)), file, device, {})
        except (SafetensorError, *_MALFORMED) as error:
            raise _damaged(path, error) from None


def read_outline(file: Location) -> Any:
    """Read a checkpoint with None for each tensor and array. Only its header is read, so it may be at a URL."""
    try:
        size = int.from_bytes(file.read(0, 8), "little")
        if size > MOST_HEADER_BYTES:
            raise ValueError("its header is too large")
        tree = _tree(json.loads(file.read(8, 8 + size)).get("__metadata__"), str(file))
        return _restore(json.loads(tree), None, None, {})
    except _MALFORMED as error:
        raise _damaged(str(file), error) from None


def _damaged(path: str, error: Exception) -> TokenmillError:
    return TokenmillError(f"{path} is damaged, or is not a safetensors file ({error}).")


def _tree(metadata: Mapping[str, str] | None, path: str) -> str:
    if not metadata or _VERSION_KEY not in metadata:
        raise TokenmillError(f"{path} was not written by save_state. Read it with safetensors itself.")
    if metadata[_VERSION_KEY] != str(CHECKPOINT_VERSION):
        raise TokenmillError(
            f"{path} has checkpoint version {metadata[_VERSION_KEY]}, and this tokenmill reads version "
            f"{CHECKPOINT_VERSION}. Upgrade tokenmill."
        )
    return metadata[_TREE_KEY]


def _restore(node: Any, file: Any, device: Any, loaded: dict[str, Any]) -> Any:
    def restore(inner: Any) -> Any:
        return _restore(inner, file, device, loaded)

    if not isinstance(node, dict):
        return node
    [(kind, content)] = node.items()
    if kind == "float":
        return float.fromhex(content)
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(map(restore, content))
    if kind == "with_metadata":
        mapping, metadata = map(restore, content)
        mapping._metadata = metadata
        return mapping
    if kind not in ("tensor", "array", "scalar"):
        return _MAPPINGS[kind]({key: restore(item) for key, item in content})
    if file is None:
        return None
    if content not in loaded:
        stored = file.get_tensor(content)  # may be a map of the file, so it is copied
        if kind == "tensor":
            loaded[content] = stored.to(device or "cpu", copy=True)
        else:
            array = np.asarray(stored).copy()
            loaded[content] = array[()] if kind == "scalar" else array
    return loaded[content]
