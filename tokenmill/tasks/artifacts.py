"""What a run shows on Prefect's dashboard. Users' names and paths are escaped, since it renders Markdown."""

import re
from base64 import b64encode
from urllib.parse import quote

from prefect import artifacts

from tokenmill.audit.report.chart import curriculum_svg
from tokenmill.audit.report.summary import summary_rows
from tokenmill.format.text import one_line, plural
from tokenmill.run.status import Result
from tokenmill.storage.location import is_url


def as_text(text: str) -> str:
    """Markdown that shows `text` as it is."""
    return re.sub(r"[^\w ]|_", lambda mark: f"&#{ord(mark[0])};", one_line(text))


def slug(name: str) -> str:
    """Artifact keys and deployment names take few characters."""
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:60] or "recipe"


def what_was_built(result: Result) -> str:
    splits = result.manifest["splits"].items()
    sizes = "; ".join(
        f"{name} {plural(s['tokens'], 'token')} in {plural(s['documents'], 'document')}" for name, s in splits
    )
    return f"Build {result.manifest['id']}: {sizes}."


def publish_artifacts(result: Result) -> None:
    manifest, key = result.manifest, slug(result.manifest["name"])
    rows = summary_rows(manifest)
    table = [list(rows[0]), *(row.values() for row in rows)]
    lines = ["| " + " | ".join(map(as_text, cells)) + " |" for cells in table]
    lines.insert(1, "|" + " --- |" * len(rows[0]))
    notes = [f"\n**Warning:** {as_text(warning)}" for warning in manifest["warnings"]]
    artifacts.create_markdown_artifact("\n".join(lines + notes), f"{key}-sources", "Asked, delivered and dropped")
    picture = "data:image/svg+xml;base64," + b64encode(curriculum_svg(manifest).encode()).decode()
    artifacts.create_image_artifact(picture, f"{key}-curriculum", "The curriculum, by token position")
    # A browser follows no link from a page to file:// or s3://, so the places are text to copy.
    folder = result.output if is_url(result.output) else "file://" + quote(result.output)
    places = "\n".join(f"    {one_line(place)}" for place in (folder, f"{folder}/report.html"))
    said = f"{as_text(what_was_built(result))}\n\nThe output and its report:\n\n{places}"
    artifacts.create_markdown_artifact(said, f"{key}-output", f"Build {manifest['id']}")
