"""The compiled loops behind the quality signals. Each fills arrays that its caller made."""
