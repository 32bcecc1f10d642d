"""Train a tokenizer on a sample of a recipe's text."""
