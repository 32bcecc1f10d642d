"""Pin and list a recipe's inputs, and check them."""
