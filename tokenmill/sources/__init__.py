"""Read a unit's rows, and turn them into documents."""
