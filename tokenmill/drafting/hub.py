"""The source for a Hub dataset."""

from typing import Any

from tokenmill.drafting.columns import guess_of
from tokenmill.drafting.draft import DraftSource, some
from tokenmill.errors import TokenmillError
from tokenmill.recipe.model import Input
from tokenmill.sources.folders.strays import TRAINING, is_held_out
from tokenmill.sources.origins.card import offered
from tokenmill.sources.origins.hub import commit_of, list_hub
from tokenmill.storage.home import home


def hub_source(repo: str, name: str) -> DraftSource:
    commit = commit_of(repo, None)
    configs, splits = offered(repo, commit)
    split = min(splits, key=lambda each: (each != "train", not TRAINING.search(each.lower()), is_held_out(each)))
    file = list_hub(Input(hub=repo, config=configs[:1], revision=commit), [split], home()).files[0]
    if (guess := guess_of(file)).fault:
        raise TokenmillError(guess.fault)

    keys: dict[str, Any] = {"hub": repo}
    comments = [guess.comment] if guess.comment else []
    if configs[1:]:
        keys["config"] = configs[0]
        comments.append(f"Other configs: {some(configs[1:], 20)}. config may list several.")
    if split != "train":
        keys["split"] = split
    if others := [each for each in splits if each != split]:
        comments.append(f"Other splits, left out: {some(others, 20)}.")
    elif is_held_out(split):
        comments.append(f"Its only split is {split}, which may be meant for evaluation.")
    if file.option("by_line"):
        keys["separator"] = "\n"
        comments.append("Each line is a document, as on the Hub. If not, set separator to what lies between them.")
    return DraftSource(name, keys | guess.keys, comments)
