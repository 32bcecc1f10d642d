"""Imported once by the fork server, so that no builder, worker or scheduler pays for its imports."""

import gc
import importlib
import pkgutil

import tokenmill

_LIBRARIES = "distributed", "distributed.http.routes", "psutil", "pyarrow.compute", "pyarrow.json", "s3fs", "tokenizers"
_NEED_PREFECT = "tokenmill.__main__", "tokenmill.cli", "tokenmill.flows", "tokenmill.tasks"

for name in (*_LIBRARIES, "tokenmill.api", "soaking.actors", "soaking.faults", "soaking.rounds"):
    importlib.import_module(name)
for package in pkgutil.iter_modules(tokenmill.__path__, "tokenmill."):
    if package.ispkg and package.name not in _NEED_PREFECT:
        for module in pkgutil.walk_packages(importlib.import_module(package.name).__path__, f"{package.name}."):
            importlib.import_module(module.name)
gc.freeze()
