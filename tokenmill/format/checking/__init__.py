"""Hold a build's files against its manifest."""
