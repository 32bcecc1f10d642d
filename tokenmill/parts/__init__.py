"""A unit into parts and their columns, and the cache that holds them."""
