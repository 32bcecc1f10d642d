"""Tables of documents and hashes, in bounded memory."""
