"""Splits, budgets, stages and order, in NumPy. No I/O."""
