"""The summary, `inspect`, the chart and report.html."""

import copy
import io
import json
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from rich.console import Console

from tests.audit.builds import build, printed, texts, write_jsonl
from tokenmill.audit.inspect import inspect
from tokenmill.audit.report.chart import curriculum_svg
from tokenmill.audit.report.html import Sample, render_report
from tokenmill.audit.report.summary import summary, summary_rows

SVG = "{http://www.w3.org/2000/svg}"
MARKUP = '</pre></title>"><script>alert(1)</script><img src=x>[bold red]{{ 7*7 }}%s[/nothing]'
CONTROLS = "\x1b]0;title\x07\x1b[2J\u202e"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.cells = set(), set(), []
        self.feed(html)
        self.text = " ".join(self.cells)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.cells += data.split()


def blocks(manifest):
    """Each band's colour and corners, in a plot of 1 by 1 with y upwards."""
    return {
        band[0].text.partition(":")[0]: (
            band.get("fill"),
            np.loadtxt(band.get("points").split(), delimiter=",") * (1, -1) + (0, 1),
        )
        for band in ElementTree.fromstring(curriculum_svg(manifest)).iter(f"{SVG}polygon")
    }


def area(corners):
    x, y = corners.T
    return abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2


def test_the_chart_gives_each_token_the_same_area(builds):
    manifest = builds("plain").manifest
    drawn, train = blocks(manifest), manifest["splits"]["train"]
    for span in train["spans"]:
        for name, tokens in span["delivered"].items():
            assert area(drawn[f"{span['name']}, {name}"][1]) == pytest.approx(tokens / train["tokens"], rel=0.001)
    (colour, main), (same, anneal) = drawn["main, web"], drawn["anneal, web"]
    assert main[:, 0].max() == anneal[:, 0].min()
    assert colour == same != drawn["main, code"][0]


def test_the_chart_slopes_a_ramp(tmp_path):
    built = build(
        tmp_path, stages=[{"name": "ramp", "tokens": 9000, "mix": {"web": "90% -> 30%", "code": "10% -> 70%"}}]
    )
    drawn = blocks(built.manifest)
    assert drawn["ramp, web"][1] == pytest.approx(np.array([[0, 0], [1, 0], [1, 0.3], [0, 0.9]]))
    assert drawn["ramp, code"][1] == pytest.approx(np.array([[0, 0.9], [1, 0.3], [1, 1], [0, 1]]))
    assert "web 90% → 30%" in Page((built.path / "report.html").read_text()).text
    assert "(10% -> 70%)" in printed(inspect(str(built)))


def test_the_report_has_the_figures_and_fetches_nothing(builds):
    built = builds("packed")
    manifest, page = built.manifest, Page((built.path / "report.html").read_text())
    assert "svg" in page.tags
    assert not page.tags & {"script", "link", "img", "iframe"}
    assert not page.attributes & {"src", "href"}
    web = manifest["sources"]["web"]
    for expected in (
        f"web 10k {web['delivered']['train']:,}",
        f"{web['bytes_per_token']:.2f}",
        f"web {web['rows_read']} {sum(web['kept'].values())}",
        "rows of 64 tokens",
        manifest["id"],
        manifest["tokenizer"]["sha256"],
        web["inputs"][0]["identity"],
        "web.parquet, row ",
    ):
        assert expected in page.text


def test_drops_repairs_and_overlap_are_told(tmp_path):
    (tmp_path / "in").mkdir()
    question = "how many wheels does the old mill on the river turn in one long day"
    path = tmp_path / "in/a.jsonl"
    write_jsonl(path, ["", "a\ud800b", "twice", "twice", f"Quiz: {question}?", *texts("a", 5)])
    path.write_text(path.read_text() + "{broken\n")
    (tmp_path / "in/photo.png").write_bytes(b"\x89PNG")
    built = build(
        tmp_path,
        sources={"a": {"path": str(tmp_path / "in"), "on_bad_row": "skip"}},
        dedup="exact",
        decontaminate=[{"name": "quiz", "path": write_jsonl(tmp_path / "quiz.jsonl", [question])}],
    )
    manifest = built.manifest | {"warnings": ["mind the gap"]}
    for shown in (printed(summary(manifest)), Page(render_report(manifest, [])).text):
        for expected in (
            "U+FFFD in 1 row",
            "1 bad row skipped",
            "photo.png",
            "quiz: 1 document dropped",
            "the old mill on the river",
            "mind the gap",
            manifest["tokenizer"]["encoders"][0],
        ):
            assert expected in shown
    (row,) = summary_rows(manifest)
    assert (row["source"], row["asked"]) == ("a", "all")
    assert sorted(row["dropped"].split(", ")) == ["1 bad_row", "1 contaminated", "1 duplicate", "1 empty"]


def test_inspect_shows_each_source_s_first_documents(builds):
    built = builds("packed")
    shown = " ".join(printed(inspect(str(built), samples=2)).split())
    for source in ("web", "code"):
        first, second, third = [origin for origin in built.origins() if origin["source"] == source][:3]
        for origin in (first, second):
            assert f"{source}: {origin['file']}, row {origin['row']} " in shown
            assert f" {source} {origin['row']} " in shown  # how its text starts
        assert f"{third['file']}, row {third['row']} " not in shown


def test_documents_and_file_names_stay_text(tmp_path):
    path = write_jsonl(tmp_path / "<b>[red]\x1b[31m.jsonl", [MARKUP + CONTROLS])
    built = build(tmp_path, sources={"a": {"path": path}})
    console = Console(file=io.StringIO(), width=300, force_terminal=True, color_system=None)
    console.print(inspect(str(built)))
    html = (built.path / "report.html").read_text()
    assert not Page(html).tags & {"script", "img"}
    for raw, shown in ((console.file.getvalue(),) * 2, (html, Page(html).text)):
        assert MARKUP in shown
        assert "<b>[red]\\x1b[31m.jsonl" in shown
        assert not set(raw) & {"\x1b", "\x07", "\u202e"}


def test_names_stay_text(builds):
    hostile = json.dumps(MARKUP + CONTROLS)[:-1]
    text = json.dumps(builds("plain").manifest | {"name": "main", "warnings": ["main"]})
    manifest = json.loads(text.replace('"web"', hostile + '1"').replace('"main"', hostile + '2"'))
    html = render_report(manifest, [Sample(MARKUP + CONTROLS + "1", "file", None, 7, "text")])
    assert not Page(html).tags & {"script", "img"}
    assert "file, byte 7" in html
    svg = ElementTree.fromstring(curriculum_svg(manifest))
    assert {element.tag.removeprefix(SVG) for element in svg.iter()} == {
        "svg",
        "title",
        "rect",
        "text",
        "polygon",
    }
    for shown in (Page(html).text, "".join(svg.itertext()), printed(summary(manifest))):
        assert MARKUP in shown
        assert not set(shown) & {"\x1b", "\x07", "\u202e"}


def test_the_report_stays_small_with_300_sources_and_90_000_inputs(builds):
    manifest = copy.deepcopy(builds("plain").manifest)
    web, train = manifest["sources"]["web"], manifest["splits"]["train"]
    manifest["sources"] = {f"s{i}": web | {"inputs": web["inputs"] * 300} for i in range(300)}
    for span in train["spans"]:
        span["delivered"] = dict.fromkeys(manifest["sources"], 10)
    html = render_report(manifest, [])
    assert len(html) < 400_000
    assert all(expected in Page(html).text for expected in ("s299", "89,700 more rows", "290 more"))
    assert len(blocks(manifest)) == 2 * 11
