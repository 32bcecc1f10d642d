"""Choose and order the documents of each split, from the indexes of cached parts."""
