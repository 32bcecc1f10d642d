"""What `tokenmill verify` checks."""
