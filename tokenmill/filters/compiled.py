"""Compile a function on first use, and keep the result on disk.

numba renews it when the function's own file changes, and not when a constant that it imports does.
"""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numba
import numpy as np

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

#: An index of this type is not checked for being negative, which halves the time of a tight loop.
unsigned: Callable[[Any], Any] = np.uint64
#: What `int` is in a kernel. numba makes a float of a signed and an unsigned number together.
signed: Callable[[Any], Any] = np.int64


def kernel(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Compile a function to run without Python's lock. It is kept beside the package, or in the user's cache."""
    options: dict[str, Any] = {"nogil": True, "no_cfunc_wrapper": True}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # neither can be written to
        return numba.njit(**options)(function)
