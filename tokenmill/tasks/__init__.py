"""Prefect tasks around the steps: retries, caching, progress and artifacts."""
