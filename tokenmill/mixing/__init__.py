"""Parts into a layout: rules, splits, budgets and order."""
