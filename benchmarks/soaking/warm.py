"""Imported once by the fork server, so that no builder, worker or scheduler pays for its imports."""

import gc
import importlib
import logging
import pkgutil

import dask
import distributed  # noqa: F401 (it adds its settings to dask's)

import tokenmill

_LIBRARIES = [
    "fsspec.parquet",
    "gigatoken",
    "psutil",
    "pyarrow.compute",
    "pyarrow.csv",
    "pyarrow.json",
    "pyarrow.parquet",
]
_LIBRARIES += ["s3fs", "tokenizers"]
_LIBRARIES += [
    *dask.config.get("distributed.scheduler.http.routes"),
    *dask.config.get("distributed.worker.http.routes"),
]
_NEED_PREFECT = "tokenmill.__main__", "tokenmill.cli", "tokenmill.flows", "tokenmill.tasks"
_NEED_TORCH = "tokenmill.loader.cuda", "tokenmill.loader.delivery", "tokenmill.trainers."

logging.disable(logging.CRITICAL)
for name in (*_LIBRARIES, "tokenmill.api", "tokenmill.flows.dag", "soaking.actors", "soaking.faults", "soaking.rounds"):
    importlib.import_module(name)
for package in pkgutil.iter_modules(tokenmill.__path__, "tokenmill."):
    if package.ispkg and package.name not in _NEED_PREFECT:
        for module in pkgutil.walk_packages(importlib.import_module(package.name).__path__, f"{package.name}."):
            if not module.name.startswith(_NEED_TORCH):
                importlib.import_module(module.name)
gc.freeze()
