"""From tokens, windows and steps to the documents behind them, and back."""
