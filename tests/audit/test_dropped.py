"""What a build lost: in the summary, in `inspect --dropped`, and in the report as a browser draws it."""

import json
import os
import random
import re
import shutil
from itertools import combinations

import pytest

from tests.audit.builds import build, printed, texts, write_jsonl
from tokenmill import TokenmillError
from tokenmill.audit.inspect import inspect, inspect_record
from tokenmill.audit.report import facts
from tokenmill.audit.report.html import render_report
from tokenmill.audit.report.summary import summary

STAGES = ["a-short-warm-up", "the-long-main-stage", "cool", "anneal"]
VOCABULARY = "the of and with that mill river wheel grain stone flour water sack bread morning village".split()  # noqa: SIM905


def page(seed, words=70):
    return " ".join(random.Random(seed).choices(VOCABULARY, k=words)) + "."


ROWS = [
    page(0),
    page(0),  # duplicate
    page(1, 200),
    page(1, 200) + " More.",  # near_duplicate
    page(2, 12),  # gopher.min_words
    page(3).replace(" ", " #"),  # gopher.max_hashes
    "",
    "tiny",
    page(4, 900),
    "A casino. " + page(5),
    *map(page, range(10, 30)),
]


@pytest.fixture(scope="module")
def cleaned(tmp_path_factory):
    """Eight reasons in one source, and stages of 3%."""
    folder = tmp_path_factory.mktemp("cleaned")
    path = write_jsonl(folder / "web.jsonl", ROWS)
    with open(path, "a") as file:
        file.write("{broken\n")
    web = {"path": path, "where": "text not contains casino", "quality": ["gopher"], "on_bad_row": "skip"}
    sources = {
        "web": web | {"min_length": 10, "max_length": 3000},
        "filler": {"path": write_jsonl(folder / "filler.jsonl", texts("filler", 3000, longest=12))},
    }
    mixes = [{"filler": 900}, {"web": "all", "filler": 18_000}, {"filler": 900}, {"filler": 900}]
    stages = [{"name": name, "mix": mix} for name, mix in zip(STAGES, mixes, strict=True)]
    return build(folder, sources=sources, stages=stages, dedup="near", shuffle=False)


def flat(renderable):
    return " ".join(printed(renderable).split())


def test_the_summary_counts_each_reason_in_rows_and_tokens(cleaned):
    shown = flat(summary(cleaned.manifest))
    for expected in (
        f"1 where 3.2% {len(ROWS[9])} B",
        "1 too_short 3.2% 5 tokens",
        f"2 gopher 6.5% {len(ROWS[4]) + len(ROWS[5]) + 2} tokens",
        f"1 duplicate 3.2% {len(ROWS[1]) + 1} tokens",
        "inspect BUILD --dropped gopher",
    ):
        assert expected in shown


@pytest.mark.parametrize(
    ("reason", "rows", "matched"),
    [
        ("duplicate", [1], [0]),
        ("near-duplicate", [3], [2]),
        ("gopher", [4, 5], []),
        ("gopher.min_words", [4], []),
        ("max_hashes", [5], []),
        ("too_long", [8], []),
        ("where", [9], []),
        ("language", [], []),
    ],
)
def test_examples_have_their_addresses(cleaned, reason, rows, matched):
    record = json.loads(json.dumps(inspect_record(str(cleaned), dropped=reason, source="web")))
    assert record["documents"] == len(rows)
    assert [each["row"] for each in record["examples"]] == rows
    assert [each["match"]["row"] for each in record["examples"] if "match" in each] == matched
    shown = flat(inspect(str(cleaned), dropped=reason, source="web"))
    assert re.findall(r"(?<!matched )web: \S+web.jsonl, row (\d+)", shown) == list(map(str, rows))
    assert re.findall(r"matched web: \S+web.jsonl, row (\d+)", shown) == list(map(str, matched))
    assert all(ROWS[row][:40] in shown for row in rows)


def test_a_threshold_s_example_gives_its_value(cleaned):
    assert "12 is below gopher.min_words: 50" in flat(inspect(str(cleaned), dropped="gopher"))
    assert facts.figure(0.100004, beside=0.1) == "0.100004"


def test_one_source(cleaned):
    shown = flat(inspect(str(cleaned), source="web"))
    assert "min_words 50 1 " in shown
    assert "filler" not in shown
    record = inspect_record(str(cleaned), source="filler", samples=2)
    assert list(record["sources"]) == ["filler"]
    assert [each["text"] for each in record["samples"]] == texts("filler", 2, longest=12)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"dropped": "dupicate"}, 'Did you mean "duplicate"'),
        ({"dropped": "zzz"}, "This build has: bad_row, duplicate"),
        ({"source": "wbe"}, 'Did you mean "web"'),
    ],
)
def test_mistakes(cleaned, arguments, said):
    with pytest.raises(TokenmillError, match=said):
        inspect(str(cleaned), **arguments)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"tokens": 1300}, "about 13%"),
        ({"tokens": 1300, "max_length": 20}, "about 26%"),  # of the half that is usable
        ({}, "all of it"),
        ({"tokens": 30_000, "max_epochs": 3, "max_length": 20}, "6.00 epochs"),
    ],
)
def test_a_part_of_a_source_never_reads_as_all_of_it(tmp_path, keys, expected):
    rows = [f"{i:09}" + "x" * 90 * (i % 2 and "max_length" in keys) for i in range(1000)]
    source = {"path": write_jsonl(tmp_path / "a.jsonl", rows), **keys, "max_epochs": 6}
    built = build(tmp_path, sources={"a": source}, shuffle=False)
    assert f'"used">{expected}<' in (built.path / "report.html").read_text()


def test_unread_files_count_as_unused(tmp_path):
    for name in "abcd":
        write_jsonl(tmp_path / f"{name}.jsonl", [f"{name}{i:08}" for i in range(100)])
    built = build(tmp_path, sources={"a": {"path": str(tmp_path / "*.jsonl"), "tokens": 500}}, shuffle=False)
    assert facts.used(built.manifest["sources"]["a"]) == "at most 12%"


def test_the_funnel_and_the_histograms_are_to_scale(cleaned):
    html, web = render_report(cleaned.manifest, []), cleaned.manifest["sources"]["web"]
    levels = re.findall(r"<li><b>(\w+)</b>.*?width:([\d.]+)%", html.partition('"funnel">')[2].partition("</ul>")[0])
    reasons = ["bad_row", "where", "empty", "too_short", "too_long", "gopher", "duplicate", "near_duplicate"]
    assert [name for name, _ in levels] == ["read", *reasons, "kept"]
    assert [round(float(width) * 31 / 100) for _, width in levels] == [31, 30, 29, 28, 27, 26, 24, 23, 22, 22]
    shaded = re.findall(r'class="signal".*?<rect x="([\d.]+)" width="([\d.]+)"', html)
    assert len(shaded) == len(web["thresholds"]) == 10
    assert tuple(map(float, shaded[0])) == (0, web["thresholds"][0]["edges"].index(50))  # min_words
    assert tuple(map(float, shaded[4])) == (10, 30)  # max_hashes: 0.1, on an axis to 0.4


_MEASURE = """() => {
  const boxes = (query) => [...document.querySelectorAll(query)].map((each) => ({
    text: each.textContent, ...each.getBoundingClientRect().toJSON()
  })).filter((box) => box.width);
  const {color, backgroundColor} = getComputedStyle(document.body);
  return {
    width: document.documentElement.scrollWidth, colours: [color, backgroundColor],
    labels: boxes(".chart text"), stages: boxes(".stage"), figures: boxes("td, .funnel b, .funnel span")
  };
}"""


@pytest.mark.slow
def test_the_report_is_legible_in_chromium(cleaned):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    flags = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    with playwright.sync_playwright() as driver:
        tab = driver.chromium.launch(
            executable_path=chromium, args=flags, chromium_sandbox=os.geteuid() != 0
        ).new_page()
        tab.goto((cleaned.path / "report.html").as_uri())
        for width, theme in ((320, "light"), (390, "dark"), (780, "light"), (1280, "dark")):
            tab.set_viewport_size({"width": width, "height": 800})
            tab.emulate_media(color_scheme=theme)
            seen = tab.evaluate(_MEASURE)
            ink, paper = (max(map(int, re.findall(r"\d+", colour))) for colour in seen["colours"])
            assert (ink - paper if theme == "dark" else paper - ink) > 180
            assert seen["width"] == width
            assert all(box["left"] >= 0 and box["right"] <= width for box in seen["labels"] + seen["figures"])
            assert min(box["height"] for box in seen["labels"]) >= 12
            assert [box["text"] for box in seen["stages"]] == STAGES
            for a, b in combinations(seen["stages"], 2):
                assert a["right"] <= b["left"] or abs(a["top"] - b["top"]) >= 15


def test_a_threshold_can_be_chosen_from_the_report_alone(project):
    texts = [" ".join(["the word of and"] * (words // 4)) + f" n{words}" for words in range(4, 120, 4)]
    built = project.read("a.jsonl", texts, quality={"gopher": {"min_words": 50}})
    page = (built.folder / "report.html").read_text().partition("min_words:")[2].partition("</figure>")[0]
    assert "fails at 49: a.jsonl, row 11" in page and "passes at 53: a.jsonl, row 12" in page
    assert "<dt>at least 20<dd>25, " in page and "<dt>at least 100<dd>5, " in page
