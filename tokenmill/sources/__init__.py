"""List a source's units, and read a unit as Arrow batches."""
