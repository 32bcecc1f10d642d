"""A build in the formats of other trainers. docs/export.md describes them."""
