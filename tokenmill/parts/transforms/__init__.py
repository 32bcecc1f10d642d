"""Documents into other documents, before they are encoded. Each transform is in the part's key."""
