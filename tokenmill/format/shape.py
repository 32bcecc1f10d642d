"""Hold parsed JSON against the TypedDicts that describe it. The loader cannot count on pydantic."""

from collections.abc import Iterator, Mapping
from functools import cache
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

_hints = cache(get_type_hints)


@cache
def _shape(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    return dict if is_typeddict(kind) else get_origin(kind) or kind, get_args(kind)


def misshapen(value: Any, kind: Any, only: Mapping[Any, set[str]], key: str = "") -> Iterator[str]:
    """The keys that are absent or of the wrong type. `only` limits some TypedDicts to a few of their keys."""
    shape, inner = _shape(kind)
    if shape in (Union, UnionType):  # always of one type and None
        yield from () if value is None else misshapen(value, inner[0], only, key)
    elif shape is Literal:
        if value not in inner:
            yield f"{key[1:]} is not one of {', '.join(inner)}"
    elif shape is not Any and type(value) is not shape and (type(value), shape) != (int, float):
        yield f"{key[1:]} is not of type {shape.__name__}"
    elif is_typeddict(kind):
        for name, hint in _hints(kind).items():
            if type(value.get(name)) is hint or (kind in only and name not in only[kind]):
                continue
            if name in value:
                yield from misshapen(value[name], hint, only, f"{key}.{name}")
            elif name in kind.__required_keys__:
                yield f"{key}.{name} is missing"[1:]
    elif shape in (dict, list):
        for index, item in value.items() if shape is dict else enumerate(value):
            if type(item) is not inner[-1]:
                yield from misshapen(item, inner[-1], only, f"{key}.{index}")
