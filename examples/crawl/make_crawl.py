"""Write two small, made-up WARC files with the faults of a real one: python make_crawl.py [FOLDER]

Each page's URL names its kind, so you can see which rule caught what.
"""

import gzip
import random
import sys
from pathlib import Path

WHO = "farmer teacher baker engineer sailor doctor painter gardener carpenter student neighbour librarian"
WHICH = "old young patient careful cheerful quiet famous curious honest tired clever generous"
DID = "repaired described visited measured painted discovered remembered photographed cleaned admired sold studied"
WHAT = "bridge garden kitchen harbour library workshop orchard lighthouse market station cottage windmill"
WHEN = "before after during despite until since"
EVENT = "storm harvest holidays election festival winter wedding flood concert journey summer meeting"
FORMS = [
    "The {which} {who} {did} the {what} {when} the {event}.",
    "Our {who} had {did} their {which} {what} {when} that {event}.",
    "One {which} {who} {did} this {what} with care {when} every {event}.",
    "Would a {who} have {did} some {what} of {which} friends {when} the {event}?",
]
GERMAN = [
    "Der Bäcker|Unsere Lehrerin|Ein müder Gärtner|Die junge Ärztin|Mein Nachbar|Eine berühmte Malerin",
    "besuchte|beschrieb|entdeckte|bewunderte|reparierte|fotografierte",
    "nach dem Sturm|vor der Ernte|während der Ferien|im letzten Winter|an jedem Morgen|trotz des Regens",
    "die alte Brücke.|den kleinen Hafen.|das schöne Rathaus.|einen stillen Garten.|die große Mühle.",
]
BANNER = "We use cookies. Accept all"
PAGE = """<!DOCTYPE html><html><head><title>A village diary</title><script>var visits = 1;</script></head><body>
<nav><a href="/">Home</a> <a href="/shop">Shop</a></nav><main>{}</main><footer>Imprint</footer></body></html>"""
STATUS = {"missing": "404 Not Found"}

chance = random.Random(0)


def sentence() -> str:
    slots = {"who": WHO, "which": WHICH, "did": DID, "what": WHAT, "when": WHEN, "event": EVENT}
    return chance.choice(FORMS).format(**{name: chance.choice(words.split()) for name, words in slots.items()})


def article(paragraphs: int = 4, sentences: int = 3) -> str:
    return "\n".join(" ".join(sentence() for _ in range(sentences)) for _ in range(paragraphs))


def german() -> str:
    return " ".join(chance.choice(part.split("|")) for _ in range(12) for part in GERMAN)


def pages(number: int) -> list[tuple[str, str]]:
    """Eight good pages, and nine others."""
    copied = article(8)
    contact = f"Write to reader{number}@mail.example, or have a look at the server at 203.0.113.{number % 250}."
    return [
        *(("article", article()) for _ in range(5)),
        ("article", copied),
        ("banner", f"{BANNER}\n{article().replace(' with ', ' with&nbsp;')}"),
        ("contact", f"{article()}\n{contact}"),
        ("copy", copied),
        ("mirror", f"{copied} Reposted by visitor {number}."),
        ("note", article(1)),
        ("german", german()),
        ("casino", article()),
        ("missing", "Not Found"),
        ("spam", article(2) + f"\nBuy a cheap {chance.choice(WHAT.split())} today, with free delivery." * 8),
        ("listing", article().replace(".", "").replace("?", "")),
        ("tags", article(2) + "".join(f" #{word}" for word in f"{WHAT} {EVENT}".split())),
    ]


def record(url: str, text: str, status: str) -> bytes:
    page = PAGE.format("".join(f"<p>{line}</p>" for line in text.splitlines()))
    block = f"HTTP/1.1 {status}\r\nContent-Type: text/html; charset=utf-8\r\n\r\n{page}".encode()
    head = (
        f"WARC/1.0\r\nWARC-Type: response\r\nWARC-Target-URI: {url}\r\nWARC-Date: 2026-01-01T00:00:00Z\r\n"
        f"Content-Type: application/http; msgtype=response\r\nContent-Length: {len(block)}\r\n\r\n"
    )
    return gzip.compress(head.encode() + block + b"\r\n\r\n", mtime=0)


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for file in range(2):
        records = [
            record(f"https://site{number}.{kind}.example/{index}", text, STATUS.get(kind, "200 OK"))
            for number in range(50 * file, 50 * file + 50)
            for index, (kind, text) in enumerate(pages(number))
        ]
        (folder / f"pages-{file}.warc.gz").write_bytes(b"".join(records))
    print(f"Wrote {2 * len(records):,} pages to {folder}")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "raw")
