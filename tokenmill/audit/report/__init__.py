"""A manifest for people: the summary and report.html."""
