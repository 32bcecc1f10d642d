"""What a build's files are, typed and checked on reading, and how to find and read them."""
