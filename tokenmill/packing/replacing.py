"""Say which build a new one takes the place of: a copied recipe that keeps its `output` would do so unnoticed."""

from contextlib import suppress

from tokenmill.errors import TokenmillError
from tokenmill.format.manifest import MANIFEST, Manifest, parse_manifest
from tokenmill.format.output import Output


def _validation(manifest: Manifest) -> list[str]:
    return [span["hash"] for span in manifest["splits"]["val"]["spans"]] if "val" in manifest["splits"] else []


def what_it_replaces(output: Output, new: Manifest) -> str | None:
    folder = output.root / output.place(new) if output.pattern else output.root
    with suppress(TokenmillError, OSError):
        old = parse_manifest((folder / MANIFEST).read(), str(folder))
        same = (old["name"], old["recipe_folder"]) == (new["name"], new["recipe_folder"])
        recipe = (
            f'this recipe, "{old["name"]}"' if same else f'another recipe, "{old["name"]}" in {old["recipe_folder"]}'
        )
        changed = "is unchanged" if _validation(old) == _validation(new) else "has changed"
        val = f" val.bin {changed}." if _validation(old) or _validation(new) else ""
        return f"It replaces build {old['id']} of {old['created'][:10]}, from {recipe}.{val}"
    return None
