"""Rows that hold conversations: reading them, and telling them from plain text."""
