"""Windows into batches, and batches to a device."""
