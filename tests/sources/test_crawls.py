"""WARC, WET and HTML, their main text, and blocked domains."""

import gzip
import json
import re

import pytest
import yaml

import tokenmill
from tests.support.crawls import crawl, page, record, request, response
from tests.support.hub import parquet
from tests.support.project import Built, sentences
from tokenmill.parts import transforms
from tokenmill.plan import side_files
from tokenmill.run import resources
from tokenmill.sources import pages
from tokenmill.storage.location import Location

TEXTS = sentences(30, words=(60, 90))
FRENCH = "Le café où nous étions déjà allés était très agréable, même à Noël."


def chunked(body):
    return b"".join(b"%x\r\n%s\r\n" % (len(each), each) for each in (body[:9], body[9:], b""))


RECORDS = [
    record("warcinfo", "", b"software: none\r\n", "application/warc-fields"),
    request("https://a.org/"),
    response("<https://a.org/>", page(TEXTS[0])),
    response("https://a.org/gone", page(TEXTS[1]), status="404 Not Found"),
    response("https://a.org/a.png", b"\x89PNG", "image/png"),
    response("https://a.org/plain", "if a < b:\n    <p>stays</p>", "text/plain"),
    response("https://a.org/fr", page(FRENCH).encode("cp1252"), 'Text/HTML; charset="ISO-8859-1"'),
    response("https://a.org/ru", page("Привет, это страница.", charset="koi8-r").encode("koi8-r"), "text/html"),
    response("https://a.org/lying", page(TEXTS[2]), headers="Content-Encoding: gzip\r\n"),
    response(
        "https://a.org/packed",
        chunked(gzip.compress(page(TEXTS[3]).encode())),
        headers="Transfer-Encoding: chunked\r\nContent-Encoding: gzip\r\n",
    ),
    response("https://a.org/bare", "<html><script>only()</script></html>"),
    response("https://a.org/bomb", gzip.compress(bytes(9 << 20)), headers="Content-Encoding: gzip\r\n"),
    record("conversion", "https://a.org/wet", "Texte déjà extrait.".encode(), "text/plain"),
]
KEPT = {
    2: TEXTS[0],
    5: "if a < b:\n    <p>stays</p>",
    6: FRENCH,
    7: "Привет, это страница.",
    9: TEXTS[3],
    12: "Texte déjà extrait.",
}


@pytest.mark.parametrize("name", ["a.warc", "A.WARC.GZ", "a.warc.wet.gz", "whole.warc.gz"])
def test_pages_and_plain_texts_are_documents_and_every_other_record_is_counted(project, name):
    members = [b"".join(RECORDS)] if name.startswith("whole") else RECORDS
    built = project.read(name, b"".join(map(gzip.compress, members) if name.lower().endswith("gz") else members))
    assert dict(zip((each["row"] for each in built.origins()), built.texts(), strict=True)) == KEPT
    reasons = {"not_a_page": 2, "http_status": 1, "not_text": 1, "undecodable": 1, "no_main_text": 1, "page_limit": 1}
    assert (built.sources["data"]["dropped"], built.manifest["warnings"]) == (reasons, [])
    assert built.sources["data"]["examples"]["http_status"][0]["text"] == "https://a.org/gone"


def test_trace_gives_the_url_though_the_crawl_is_gone(project):
    project.write("d/a.warc", crawl(TEXTS[:20])), project.write("d/b.warc", crawl(TEXTS[20:], "other.org"))
    built = project.build({"web": "d", "plain": project.write("p.jsonl", ["no url"])}, shuffle=True, stages="mixed")
    for path in project.folder.glob("d/*"):
        path.unlink()
    urls = [*(f"https://example.org/{n}" for n in range(20)), *(f"https://other.org/{n}" for n in range(10)), None]
    found = {each.text: each.url for each in tokenmill.trace(built.folder, document=range(31))}
    assert found == dict(zip([*TEXTS, "no url"], urls, strict=True))


def test_a_cut_or_damaged_file_is_an_error(project):
    whole = crawl(TEXTS[:2])
    last = len(whole) - len(response("https://example.org/1", page(TEXTS[1])))
    for size in [*range(last + 1, last + 300, 37), len(whole) - 5]:
        assert "a.warc is truncated" in project.error(project.read, "a.warc", whole[:size])
    assert "a.warc.gz is truncated" in project.error(project.read, "a.warc.gz", gzip.compress(whole)[:-20])
    assert "a.warc, row 1: its bytes do not match" in project.error(
        project.read, "a.warc", whole.replace(b"Shop", b"Shoe", 1)
    )


@pytest.mark.parametrize("extract", ["fast", "precise"])
def test_every_way_to_store_pages_gives_their_text(project, hub, extract):
    htmls = [page(text) for text in TEXTS[:4]]
    for number, html in enumerate(htmls):
        project.write(f"site/{number}.{('html', 'HTM')[number % 2]}", html.encode(("utf-8-sig", "utf-8")[number % 2]))
    hub.files["a.warc.gz"] = gzip.compress(crawl(TEXTS[:4]))
    project.write("a.parquet", parquet({"html": htmls}))
    for source in ({"path": "site"}, {"path": f"{hub.url}/files/a.warc.gz"}, {"path": "a.parquet", "text": "html"}):
        assert project.build({"a": source | {"extract": extract}}).texts() == TEXTS[:4]


def test_by_default_only_pages_are_extracted_and_none_keeps_the_markup(project):
    project.write("d/a.html", page(FRENCH, charset="windows-1252").encode("cp1252"))
    project.write("d/b.txt", "<p>plain</p>")
    assert project.read("d").texts() == [FRENCH, "<p>plain</p>"]
    assert project.read("c.html", page("x"), extract="none").texts() == [page("x")]


@pytest.mark.parametrize(
    "html",
    [
        "<div>" * 20_000 + "text",
        "<p>x</p>" * 30_000,
        "<div>" * 200 + "<a href=x>link</a>" * 10_000,
        "<p " + " ".join(f"a{n}='>'" for n in range(20_000)) + ">text",
        "x " * pages.MAX_PAGE_BYTES,
    ],
    ids=["deep", "many tags", "deep and many", "attributes", "huge"],
)
def test_a_page_past_a_limit_is_dropped_and_counted(project, html):
    project.write("d/a.html", html), project.write("d/b.html", page(TEXTS[0]))
    built = project.read("d")
    assert (built.texts(), built.sources["data"]["dropped"]) == (TEXTS[:1], {"page_limit": 1})


def test_another_tokenizer_or_rule_extracts_nothing_again(project, gpt2, monkeypatch):
    sources = {"a": project.write("a.warc", crawl(TEXTS))}
    project.build(sources)
    monkeypatch.setattr(transforms, "main_text", None)
    assert project.build({"a": {"path": "a.warc", "split_by": "url"}}, tokenizer=gpt2).sources["a"]["kept"] == {
        "train": 30
    }
    with pytest.raises(TypeError):
        project.build({"a": {"path": "a.warc", "extract": "precise"}})


def test_what_redact_hides_is_in_no_cached_text_or_url(project):
    project.write("a.warc", response("https://a.org/?to=ann@private.org", page("Write to ann@private.org today.")))
    built = project.read("a.warc", redact="email")
    assert built.texts() == ["Write to email@example.com today."]
    files = [path for folder in ("cache", "out") for path in (project.folder / folder).rglob("*") if path.is_file()]
    assert not any(b"private" in path.read_bytes() for path in files)
    assert "private" not in built.origins()[0]["url"]


def test_a_held_out_page_stays_out_under_another_extractor(project):
    project.write("a.warc", crawl([f"{text}</p><p>It goes on." for text in TEXTS]))
    first = project.build({"a": "a.warc"}, validation="30%")
    later = project.build(
        {"a": {"path": "a.warc", "extract": "precise"}}, validation=None, splits_from="out", output="b"
    )
    assert later.texts()[0] not in first.texts()
    assert [each["row"] for each in later.origins()] == [each["row"] for each in first.origins()]


def test_blocked_domains_and_those_below_them_are_never_extracted(project, monkeypatch):
    hosts = ["bad.com", "WWW.Bad.Com:8080", "user@ads.net", "bücher.de", "hosts.org", "notbad.com", "bad.com.au", "com"]
    project.write(
        "a.warc", b"".join(response(f"http://{host}/bad.com", page(f"page {n}")) for n, host in enumerate(hosts))
    )
    listed = "\ufeff# a list\r\nBAD.com\r\n\r\n*.ads.net \nxn--bcher-kva.de\n0.0.0.0 hosts.org # why\n"
    seen = []
    monkeypatch.setattr(
        transforms, "main_text", lambda html, precise: seen.append(html) or pages.main_text(html, precise)
    )
    built = project.read("a.warc", block_domains=project.write("blocked.txt.gz", gzip.compress(listed.encode())))
    assert (built.texts(), len(seen)) == (["page 5", "page 6", "page 7"], 3)
    assert built.sources["data"]["dropped"] == {"blocked_domain": 5}
    assert (
        len(project.read("a.warc", block_domains=project.write("blocked.txt.gz", gzip.compress(b"com"))).texts()) == 4
    )
    wrong = project.write("wrong.txt", "a.org\nb.org,spam\n")
    assert 'wrong.txt, line 2: "b.org,spam" is no domain' in project.error(project.read, "a.warc", block_domains=wrong)
    assert "lists no domain" in project.error(project.read, "a.warc", block_domains=project.write("cut.txt", ""))


def test_a_table_is_blocked_by_its_own_column(project):
    rows = [{"text": "a", "meta": {"url": "bad.com/a"}}, {"text": "b", "meta": {"url": None}}]
    blocked = {"path": project.write("blocked.txt", "bad.com"), "column": "meta.url"}
    assert project.read("a.jsonl", rows, block_domains=blocked).texts() == ["b"]
    assert 'has no column "url"' in project.error(project.read, "a.jsonl", block_domains="blocked.txt")


def test_a_machine_without_a_side_file_gets_it_from_the_cache(project):
    path = project.folder / project.write("list.txt", "a.org\n")
    file = side_files.side_file(Location.of(path), Location.of(project.folder / "cache"))
    file.share()
    path.write_text("another.org\n")
    assert Location.of(file.local_path()).read() == b"a.org\n"


def test_init_and_plan_know_crawls(project):
    project.write("crawl/a.warc.gz", gzip.compress(crawl(TEXTS)))
    project.write("saved.jsonl", [{"id": n, "html": page(text[::-1])} for n, text in enumerate(TEXTS)])
    project.command("init", "crawl", "saved.jsonl", "--tokenizer", "bytes")
    sources = yaml.safe_load((project.folder / "recipe.yaml").read_text())["sources"]
    assert sources == {"crawl": {"path": "crawl"}, "saved": {"path": "saved.jsonl", "text": "html", "extract": "fast"}}
    planned = json.loads(project.command("plan", "recipe.yaml", "--json", "--cache", "cold").stdout)["sources"]["crawl"]
    assert planned["available"] == pytest.approx(sum(map(len, TEXTS)), rel=0.1)


@pytest.mark.slow
def test_processes_and_dask_give_the_bytes_of_threads(project, cluster, s3, s3_server, monkeypatch):
    cluster.add_worker()
    for number in range(3):
        data = gzip.compress(crawl(TEXTS[number::3], f"site{number}.org"))
        project.write(f"d/{number}.warc.gz", data), s3_server.fs.pipe_file(f"{s3}/d/{number}.warc.gz", data)
    project.write("rate.py", "def rate(text):\n    return len(text)\n")
    keys = {"block_domains": project.write("blocked.txt", "site1.org"), "keep": "top 70%", "repeat": {"top 20%": 3}}
    source = {"path": "d", "score": {"function": "rate.py:rate"}, **keys}
    monkeypatch.setattr(resources, "_can_use_processes", lambda plan: False)
    threads = project.build({"a": source}, shuffle=True)
    monkeypatch.undo()
    assert project.build({"a": source}, shuffle=True, cache="cold", output="b").id == threads.id
    project.build(
        {"a": source | {"path": f"{s3}/d"}}, {"dask": cluster.address}, shuffle=True, cache=f"{s3}/cache", output="c"
    )
    assert Built(project.folder / "c").id == threads.id
    assert all(re.match(r"https://site[02]", each["url"]) for each in Built(project.folder / "c").origins())
