"""Find the earlier builds that `after` and `splits_from` name, and check that this recipe can follow them."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.format.files import BuildFiles, open_build
from tokenmill.format.manifest import LATEST, MANIFEST, SERVED, Manifest, sources_of
from tokenmill.format.output import BUILD_FILE, Output
from tokenmill.inputs.units import InputFile
from tokenmill.loader.served import run_state
from tokenmill.plan.pinned import MovedInputs
from tokenmill.recipe.load import LoadedRecipe
from tokenmill.recipe.model import Recipe, Source
from tokenmill.storage.location import Location
from tokenmill.tokenizer.config import FILE
from tokenmill.tokenizer.resolve import Tokenizer


@dataclass(frozen=True)
class EarlierBuild:
    url: str
    manifest: Manifest
    state: dict[str, Any] | None = None  # of the run that read it; None stands for the whole build

    @property
    def held_out(self) -> list[str]:
        return [split for split in self.manifest["splits"] if split != "train"]

    def files_of(self, split: str) -> list[str]:
        own = (name for name in self.manifest["files"] if name.startswith((f"{split}.", f"{split}-")))
        return list(filter(BUILD_FILE.fullmatch, own))

    @property
    def splits_key(self) -> list[tuple[str, str]]:
        files = self.manifest["files"]
        return [(name, files[name]["sha256"]) for split in self.held_out for name in self.files_of(split)]

    @property
    def served_key(self) -> tuple[Any, ...]:
        before = self.manifest["files"].get(SERVED)
        return self.manifest["id"], json.dumps(self.state, sort_keys=True), before and before["sha256"]

    @property
    def has_addresses(self) -> bool:
        """Whether it knows some documents by file and row, as the releases that stored no origins did."""
        manifest = self.manifest
        inherited = "after" in manifest and manifest["after"].get("addresses", False)
        return inherited or any(f"{split}.origins.bin" not in manifest["files"] for split in manifest["splits"])

    def predecessor(self, recipe: Recipe, lacking: set[str]) -> "EarlierBuild | None":
        """Open the build that this one was made after, for what this one does not hand on."""
        if not (record := self.manifest.get("after")):
            return None
        with suppress(TokenmillError), open_build(record["build"]) as build:
            if build.manifest["id"] == record["id"]:
                return EarlierBuild(build.url, build.manifest, record["state"])
        if "earlier-inputs" in recipe.accept or not ("signatures" in lacking or _transforms(recipe, self.manifest)):
            return None
        raise TokenmillError(
            f"after: {Location(self.url)} was made after {record['build']}, which is gone or changed. Without it, "
            "changed or near copies of what that build served cannot be known. Put it back, or set "
            "accept: [earlier-inputs]."
        )

    def refuse_changed_inputs(self, recipe: Recipe, files: Iterable[InputFile]) -> None:
        """Stop if an input has changed where the earlier build knows its documents only by file and row."""
        if self.has_addresses and "earlier-inputs" not in recipe.accept and _transforms(recipe, self.manifest):
            records = (source for split in ("train", "val") for source in sources_of(self.manifest, split).values())
            sizes = {file["url"]: file["size"] for source in records for file in source["inputs"]}
            if changed := next((file for file in files if sizes.get(file.url, file.size) != file.size), None):
                raise TokenmillError(
                    f"{changed.name} has changed since {Location(self.url)} was built, and that release knew a "
                    "document by its file and row. A held-out or served one whose tokens are now different would be "
                    "trained on. Put the file back, with new rows in another, or set accept: [earlier-inputs]."
                )

    def open(self) -> BuildFiles:
        """Open the build. Its reader checks each file's SHA-256."""
        build = open_build(self.url, own_files_only=False)
        if build.manifest["files"] != self.manifest["files"]:
            build.close()
            raise TokenmillError(f"{Location(self.url)} was replaced during this build. Run the build again.")
        return build


def _transforms(recipe: Recipe, earlier: Manifest) -> bool:
    """Tell whether a row may have other tokens than it had in the earlier build."""
    before = (Source.model_construct(**each) for each in earlier["recipe"]["sources"].values())
    return any(source.transforms or source.fim for source in (*recipe.sources.values(), *before))


def _same(one: Location, other: Location) -> bool:
    return len({os.path.realpath(each.url) if each.is_local else each.url.rstrip("/") for each in (one, other)}) == 1


def refuse_replacing(named: Location, found: str, output: Output, follows_newest: bool) -> None:
    today = output.pattern.replace("{date}", datetime.now(UTC).date().isoformat())
    named = named.parent if named.name in (MANIFEST, LATEST) else named
    if _same(Location(found), output.root / today if today else output.root):
        raise TokenmillError(f"the output would replace {Location(found)}, which this build needs. Set another output.")
    if _same(named, output.root) and not follows_newest:
        raise TokenmillError(f"{named} means its newest build, which this one would become. Name {Location(found)}.")


def refuse_other_tokens(build: BuildFiles, tokenizer: Tokenizer) -> None:
    theirs, ends = build.manifest["tokenizer"], build.manifest["special_ids"]
    if theirs["sha256"] != tokenizer.sha256:
        raise TokenmillError(
            f"{Location(build.url)} has another tokenizer, {theirs['name']}, whose tokens this build needs. "
            f"Use that one: a copy is at {Location(build.url) / FILE}."
        )
    if (ends["eos"], ends["bos"]) != (tokenizer.eos, tokenizer.bos):
        raise TokenmillError(
            f"the tokenizer of {Location(build.url)} puts another EOS or BOS round its documents. Under tokenizer, "
            f"set eos: {ends['eos']} and bos: {'false' if ends['bos'] is None else ends['bos']}."
        )


def _refuse_other_shape(earlier: EarlierBuild, loaded: LoadedRecipe, tokenizer: Tokenizer) -> None:
    """Refuse an earlier build of another shape, since one manifest describes all the splits."""
    recipe, theirs = loaded.recipe, earlier.manifest
    row = theirs["packing"]["row_tokens"] if theirs["packing"] else None
    carried = f"val and test come from {Location(earlier.url)} byte for byte, so"
    if theirs["dtype"] != (tokenizer.dtype if recipe.dtype == "auto" else recipe.dtype):
        raise TokenmillError(f"{carried} the dtype must be the same. Set dtype: {theirs['dtype']}.")
    if row != recipe.row_tokens:
        fix = f"Set packing: {{best_fit: {row}}}." if row else "Set packing: concatenate."
        raise TokenmillError(f"{carried} the packing must be the same. {fix}")


def _refuse_other_groups(earlier: EarlierBuild, recipe: Recipe) -> None:
    """Stop if `split_by` differs from the earlier build's.

    The groups that a build holds out are known only where both recipes have the same `split_by`.
    """
    theirs = sources_of(earlier.manifest, "val")
    grouped = {name: record["split_by"] for name, record in theirs.items() if "split_by" in record}
    for name, source in recipe.sources.items():
        if name in grouped and (source.split_by or "").casefold() != grouped[name].casefold():
            raise TokenmillError(
                f'{Location(earlier.url)} held out whole groups of source "{name}", which would now be trained on. '
                f"Set split_by: {grouped[name]} on it."
            )
        if source.split_by and name not in grouped and (name in theirs or not grouped):
            raise TokenmillError(
                f'{Location(earlier.url)} was split without the split_by of source "{name}", so the groups in its val '
                "are not known. Remove split_by, or hold out anew."
            )


def find_earlier(
    key: str, loaded: LoadedRecipe, tokenizer: Tokenizer, output: Output, moved: MovedInputs
) -> EarlierBuild:
    """Find the build that `key` names, which is "after" or "splits_from"."""
    recipe, after = loaded.recipe, loaded.recipe.after if key == "after" else None
    pinned: Any = loaded.pinned and loaded.pinned.get(key)
    typed = after.build if after else recipe.splits_from or ""
    named = moved(Location(pinned["build"])) if pinned else Location.of(typed, loaded.folder)
    with open_build(named.url) as build:
        earlier = EarlierBuild(build.url, build.manifest)
        refuse_replacing(named, build.url, output, follows_newest=not after)
        refuse_other_tokens(build, tokenizer)
        if pinned and after and pinned["id"] != build.manifest["id"]:
            raise TokenmillError(f"{named} no longer holds the build {pinned['id']}. Put that back.")
        if (state := pinned.get("state") if pinned else after and after.state) is not None:
            state = state if isinstance(state, dict) else Location.of(str(state), loaded.folder).url
            earlier = replace(earlier, state=run_state(build, state))
    if not after and not earlier.held_out:
        raise TokenmillError(f"{named} has no val or test to carry over. Build it with validation, or remove the key.")
    if earlier.held_out and not (after and recipe.splits_from):
        _refuse_other_shape(earlier, loaded, tokenizer)
        _refuse_other_groups(earlier, recipe)
    return earlier
