"""The recipe's `map`: it sees each page before the rules do."""

import html


def fix(text: str) -> str | None:
    if text.startswith("404 Not Found"):
        return None
    lines = html.unescape(text).replace("\xa0", " ").splitlines()
    return "\n".join(line for line in lines if not line.startswith("We use cookies"))
