"""Batches and documents from a build. Needs NumPy alone."""
