"""The typed recipe and its error messages."""
