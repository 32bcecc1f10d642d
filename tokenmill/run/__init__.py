"""The steps in order, the workers that they run on, progress and estimates."""
