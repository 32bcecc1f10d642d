"""Where input files lie: a disk, a URL or the Hub. What each file is right now, and its stored bytes."""
