"""The recipe's `map`: it sees each page's main text before the rules do."""


def fix(text: str) -> str | None:
    lines = text.replace("\xa0", " ").splitlines()
    return "\n".join(line for line in lines if line and not line.startswith("We use cookies"))
