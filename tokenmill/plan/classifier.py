"""Load a fastText classifier, and score texts with it."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from tokenmill.errors import TokenmillError, suggest
from tokenmill.plan.side_files import SideFile

FASTTEXT = "fasttext-community"
LABEL = "__label__"
GOOD, BAD = "good", "bad"


def as_line(text: str) -> str:
    """Put a text on one line, with no word that fastText would take for a label or for the line's end."""
    return " ".join(text.replace("\0", " ").split()).replace(LABEL, "_label_").replace("</s>", "<_s>")


@lru_cache(2)
def _model(file: SideFile) -> Any:
    import fasttext

    try:
        return fasttext.load_model(file.local_path())
    except ValueError:
        raise TokenmillError(f"score: {file.name} is no fastText model. Name its .bin or .ftz file.") from None


def _label(file: SideFile, typed: str | None) -> str:
    labels = {each.removeprefix(LABEL): each for each in _model(file).get_labels()}
    if (wanted := (typed or GOOD).removeprefix(LABEL)) not in labels:
        lack = f'has no label "{typed}"' if typed else "needs the label whose probability is the score"
        raise TokenmillError(f"score: {file.name} {lack}. {suggest(wanted, list(labels)[:200])}")
    return labels[wanted]


def check_model(file: SideFile, label: str | None) -> None:
    _label(file, label)
    _model.cache_clear()  # the workers load their own


def probabilities(file: SideFile, label: str | None, texts: Iterable[str]) -> list[float]:
    model, wanted = _model(file), _label(file, label)
    predictions = (dict(zip(*model.predict(as_line(text), k=-1), strict=True)) for text in texts)
    return [min(each.get(wanted, 0.0), 1.0) for each in predictions]
