"""Adapters for training frameworks. Each imports its framework, and needs no more of ours than the loader."""
