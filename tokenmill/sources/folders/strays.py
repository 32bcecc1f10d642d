"""The files of a folder whose names say that they are not for training."""

import re
from collections.abc import Sequence

from tokenmill.sources.folders.choosing import leaf_of
from tokenmill.sources.kinds import COMPRESSIONS, kind_of
from tokenmill.sources.units import InputFile

HELD_OUT = re.compile(r"(?<![a-z])(test(ing|set)?|val|valid(ation)?|dev|eval(uation)?|h[eo]ld[-_]?out)(?![a-z])")
TRAINING = re.compile(r"(?<![a-z])train(ing|set)?(?![a-z])")
_SCRIPT = re.compile(r"\.(py|sh|bash|zsh|bat|ps1|r|jl|js|pl|rb|sql|ya?ml|toml|cfg|ini|log)$")
_PROSE = re.compile(rf"\.(txt|text)(\.({'|'.join(COMPRESSIONS)}))?$")


def is_held_out(name: str) -> bool:
    return bool(HELD_OUT.search(name.lower())) and not TRAINING.search(name.lower())


def is_data(file: InputFile) -> bool:
    """Or else code. `wiki.test.raw` is data by its name."""
    leaf = leaf_of(file.order_name)
    names_a_split = not kind_of(leaf)[0] and (TRAINING.search(leaf) or HELD_OUT.search(leaf))
    return file.format != "text" or bool(_PROSE.search(leaf) or names_a_split)


def may_be_stray(name: str) -> bool:
    return is_held_out(name) or bool(_SCRIPT.search(name.lower()))


def stray_files(files: Sequence[InputFile]) -> dict[str, list[InputFile]]:
    """By what they are. In a folder of code, scripts and tests are the data."""
    data = list(filter(is_data, files))
    held = [file for file in data if is_held_out(file.order_name)]
    tables = [file for file in data if file.format != "text"]
    has_training = any(TRAINING.search(file.order_name.lower()) for file in data)
    scripts = [file for file in files if file.format == "text" and _SCRIPT.search(file.order_name.lower())]
    if sum(file.size for file in scripts) > sum(file.size for file in data) and len(scripts) > len(data):
        return {}
    found = {"held-out file": held if (has_training or tables) and len(held) < len(data) else []}
    found["script"] = scripts if tables or has_training else []
    return {noun: own for noun, own in found.items() if own}
