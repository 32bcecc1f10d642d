"""What a text is like, for the rules that clean a crawl, and its redaction. No I/O."""
