"""From a file's stored bytes to its content: codecs, first bytes, and room for a copy."""
