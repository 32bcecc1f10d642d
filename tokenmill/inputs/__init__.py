"""Find a source's files, cut them into units, and open them wherever they lie."""
