"""Compare and sort rows by their columns, for `where` and `order_by`."""
