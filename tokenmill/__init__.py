"""tokenmill builds language-model training data from one recipe.

Names load on first use, so that `tokenmill.loader` imports with NumPy alone.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tokenmill.errors import TokenmillError
from tokenmill.version import VERSION

if TYPE_CHECKING:
    from tokenmill.api import build
    from tokenmill.audit.tracing.find import find
    from tokenmill.audit.tracing.trace import trace
    from tokenmill.recipe.model import Recipe
    from tokenmill.tuning.law import MixingLaw

__version__ = VERSION
__all__ = ["MixingLaw", "Recipe", "TokenmillError", "build", "find", "trace"]

_HOMES = {
    "MixingLaw": "tokenmill.tuning.law",
    "build": "tokenmill.api",
    "Recipe": "tokenmill.recipe.model",
    "trace": "tokenmill.audit.tracing.trace",
    "find": "tokenmill.audit.tracing.find",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tokenmill' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
