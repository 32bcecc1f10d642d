"""A layout into shards, tables and a manifest, and the publishing of them."""
