"""What earlier builds hold out, and what their runs have served."""
