"""Values with a row for each document of a part, cached beside it."""
