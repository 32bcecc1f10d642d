"""Read a finished build: inspect, trace, verify, diff and the report."""
