"""A score for each page. A real crawl would get a classifier's: see docs/cleaning.md."""


def variety(text: str) -> float:
    words = text.lower().split()
    return len(set(words)) / len(words)
