"""Archives: each member is read as a file of a folder is, from the archive's own stream."""
