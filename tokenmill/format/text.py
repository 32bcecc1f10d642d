"""Numbers and users' text, as people read them."""

import re

# Terminal controls, marks that reorder a line, and what neither UTF-8 nor XML can hold.
_UNSAFE = r"\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff"
_UNSAFE_IN_TEXT = re.compile(f"[{_UNSAFE}]")
_UNSAFE_IN_LINE = re.compile(rf"[{_UNSAFE}\t\n\u2028\u2029]")


def _scaled(number: float, units: tuple[str, ...]) -> str:
    for unit in units[:-1]:
        if abs(number) < 999.5:
            return f"{number:.3g}{unit}"
        number /= 1000
    return f"{number:.3g}{units[-1]}" if abs(number) < 999.5 else f"{number:,.0f}{units[-1]}"


def count(number: float) -> str:
    """Format a count in three digits, as a recipe writes it: `710M`."""
    return _scaled(round(number), ("", "k", "M", "B", "T"))


def size(number: float) -> str:
    """Format bytes, in powers of 1,000: `1.42 GB`."""
    return _scaled(round(number), (" B", " kB", " MB", " GB", " TB"))


def percent(part: float, whole: float = 1.0) -> str:
    """Format a share, which is `0%` or `100%` only if it is exactly that."""
    share = 100 * part / whole if whole else 0.0
    if 0 < share < 0.01:
        return "<0.01%"
    if 99.9 < share < 100:
        return ">99.9%"
    return f"{share:.2g}%" if share < 1 else f"{share:.1f}".removesuffix(".0") + "%"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _escaped(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()


def printable(text: str) -> str:
    """Return `text` with its control characters spelled out. Line feeds and tabs stay."""
    return _UNSAFE_IN_TEXT.sub(_escaped, text)


def one_line(text: str) -> str:
    """Spell out a name's control characters, line feeds and tabs included."""
    return _UNSAFE_IN_LINE.sub(_escaped, text)


def clipped(text: str, characters: int) -> str:
    return text if len(text) <= characters else text[: characters - 1] + "…"


def place(file: str, row: int | None, byte: int | None) -> str:
    """Describe where a document stands in its input."""
    return f"{file}, row {row}" if row is not None else f"{file}, byte {byte}"
