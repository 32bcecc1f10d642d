"""Which files of a folder are its data, and what the folder says about them."""
