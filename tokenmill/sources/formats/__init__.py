"""One reader for each format. Each is `read(file, start, end, reading)`, and yields `Rows`."""
