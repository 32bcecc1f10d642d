"""Find a better mix from small training runs."""
