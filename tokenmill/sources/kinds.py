"""A file's format and compression, from its name."""

COMPRESSIONS = {"gz": "gzip", "gzip": "gzip", "zst": "zstd", "zstd": "zstd", "bz2": "bz2", "xz": "xz"}

_TEXT = """txt text md markdown mdx rst adoc org tex bib log srt vtt html htm xml css scss yaml yml toml ini cfg
py pyi pyx c h cc cpp cxx hpp hh cu cuh cs java kt scala go rs swift m mm js mjs jsx ts tsx vue rb php pl pm
lua r jl hs ml ex exs erl clj lisp el dart zig f90 s asm v sv sh bash zsh ps1 bat sql proto cmake lean"""

FORMATS = dict.fromkeys(_TEXT.split(), "text") | {
    "parquet": "parquet",
    "pq": "parquet",
    "parq": "parquet",
    "arrow": "arrow",
    "feather": "arrow",
    "ipc": "arrow",
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "json": "json",
    "csv": "csv",
    "tsv": "tsv",
    "tar": "tar",
    "zip": "zip",
}
ARCHIVES = ("tar", "zip")
_SHORT_TARS = {"tgz": "gzip", "tzst": "zstd", "tbz": "bz2", "tbz2": "bz2", "txz": "xz"}


def kind_of(name: str) -> tuple[str | None, str | None]:
    """The format and the compression; None where the name does not tell."""
    extensions = name.lower().rpartition("/")[2].split(".")[1:]
    if extensions and extensions[-1] in _SHORT_TARS:
        return "tar", _SHORT_TARS[extensions[-1]]
    compression = COMPRESSIONS[extensions.pop()] if extensions and extensions[-1] in COMPRESSIONS else None
    return FORMATS.get(extensions[-1]) if extensions else None, compression
