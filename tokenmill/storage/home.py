"""This machine's own folder for tokenmill: the default cache, scratch space and the dashboard's address."""

import os

import platformdirs

from tokenmill.storage.location import Location


def home() -> Location:
    return Location.of(os.environ.get("TOKENMILL_HOME") or platformdirs.user_cache_dir("tokenmill"))


def scratch_folder() -> Location:
    """Its entries are named by `owner_name`."""
    return home() / "scratch"
