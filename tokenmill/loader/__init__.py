"""Batches and documents for a training script. Needs NumPy alone; docs/loader.md is the manual."""

from tokenmill.loader.checkpoint import load_state, save_state
from tokenmill.loader.loader import Loader
from tokenmill.loader.raw import periodic_tokens, write_tokens
from tokenmill.loader.store import TokenStore

__all__ = ["Loader", "TokenStore", "load_state", "periodic_tokens", "save_state", "write_tokens"]
