"""A doubtful finding about a build, and whether it stops the build."""

from typing import NamedTuple

#: Only the user can know whether these are meant. `accept` lifts each.
STOPS = (
    *("counts", "earlier-inputs", "empty-rows", "eos", "hub-formats", "lost-text", "missing-shards"),
    *("one-document", "special-tokens", "unknown-tokens", "unread-column", "unread-tokens"),
)
#: The build is what was asked for.
NEWS = (
    *(
        "accelerator",
        "empty-column",
        "empty-split",
        "empty-stage",
        "epochs",
        "hub-lines",
        "mostly-dropped",
        "no-training",
    ),
    *("no-validation", "shares", "uint32", "unused-source"),
)
#: `accept` takes these too. With `stray-files`, a folder is read whole. The others change nothing.
OTHER_CODES = ("stray-files", "bos", "changed-text", "file-order", "repeated-header", "white-space")
CODES = (*STOPS, *NEWS, *OTHER_CODES)


class BuildWarning(NamedTuple):
    code: str
    source: str | None
    text: str  # it names the key that settles it
    stops: bool = False

    def __str__(self) -> str:
        subject = f'source "{self.source}": ' if self.source else ""
        return f"[{self.code}] {subject}{self.text} If that is meant, set accept: [{self.code}]."


def stop(code: str, source: str | None, text: str) -> BuildWarning:
    return BuildWarning(code, source, text, stops=True)
