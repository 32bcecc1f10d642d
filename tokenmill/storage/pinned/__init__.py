"""Read ranges of files that may be replaced at any moment, and never mix two versions."""
