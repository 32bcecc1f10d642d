"""Write made-up text, and conversations about it, into a folder: python make_chats.py [FOLDER]"""

import json
import random
import sys
from pathlib import Path

WHO = ["farmer", "teacher", "baker", "engineer", "sailor", "doctor", "painter", "gardener", "carpenter", "student"]
DID = ["repaired", "described", "visited", "measured", "painted", "discovered", "cleaned", "admired", "sold"]
WHAT = ["bridge", "garden", "kitchen", "harbour", "library", "workshop", "orchard", "lighthouse", "market", "station"]

chance = random.Random(0)


def deed() -> tuple[str, str, str]:
    return chance.choice(WHO), chance.choice(DID), chance.choice(WHAT)


def story() -> str:
    return " ".join("The {} {} the {}.".format(*deed()) for _ in range(chance.randint(4, 12)))


def exchange() -> list[dict[str, str]]:
    who, did, what = deed()
    question, answer = chance.choice([("Who did it?", f"The {who} did."), ("Where was it?", f"At the {what}.")])
    return [
        {"role": "user", "content": f"The {who} {did} the {what}. {question}"},
        {"role": "assistant", "content": answer},
    ]


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    stories = [{"text": story()} for _ in range(1000)]
    chats = [{"messages": [turn for _ in range(chance.randint(2, 3)) for turn in exchange()]} for _ in range(1000)]
    for name, rows in (("stories", stories), ("chats", chats)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    print(f"Wrote {len(stories):,} stories and {len(chats):,} conversations to {folder}")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "raw")
