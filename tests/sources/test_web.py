"""Sources over HTTP, from servers that behave less well than S3."""

import gzip
import json
import time
import zlib
from contextlib import suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from tests.support.hub import parquet
from tests.support.project import jsonl, sentences
from tokenmill.inputs import stored as stored_module
from tokenmill.inputs import web
from tokenmill.inputs.stored import open_bytes
from tokenmill.inputs.units import InputFile
from tokenmill.inputs.web import look_up, stable_url
from tokenmill.storage.location import Location

TEXTS = sentences(400)
ROWS = jsonl(TEXTS)
PAGE = b"<!DOCTYPE html><html>Sign in</html>"


class _Visit(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        self.server.asked.append((self.path, self.headers.get("Range")))
        with suppress(ConnectionError):
            self.server.answer(self)

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), "ETag": '"1"', **headers}.items():
            if value is not None:
                self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)

    def ranged(self, data, total=None, **headers):
        if "Range" not in self.headers:
            return self.reply(200, data, **headers)
        start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        told = f"bytes {start}-{last}/{total or len(data)}"
        return self.reply(206, data[start : last + 1], Content_Range=told, **headers)


@pytest.fixture
def site():
    """`answer(visit)` replies to each GET."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Visit)
    server.url, server.asked = f"http://127.0.0.1:{server.server_port}", []
    Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
    stored_module.forget_copies()


def downloads(site):
    return sum(asked != "bytes=0-0" for _, asked in site.asked)


def test_a_range_of_an_unknown_total_is_no_size(project, site):
    site.answer = lambda visit: visit.ranged(b"the whole text", total="*")
    assert project.read(f"{site.url}/a.txt").texts() == ["the whole text"]


@pytest.mark.parametrize("redirected", [True, False])
def test_a_sign_in_page_is_no_corpus(project, site, redirected):
    def answer(visit):
        if redirected and visit.path == "/a.txt":
            return visit.reply(302, Location="/login?state=made-up-secret")
        return visit.reply(200, PAGE, Content_Type="text/html; charset=utf-8")

    site.answer = answer
    message = project.error(project.read, f"{site.url}/a.txt")
    assert "a.txt" in message and "web page" in message and "made-up-secret" not in message


def test_a_sign_in_page_that_comes_after_the_listing_is_no_corpus(project, site):
    site.answer = lambda visit: (
        visit.ranged(b"x" * len(PAGE)) if len(site.asked) == 1 else visit.reply(200, PAGE, Content_Type="text/html")
    )
    assert "web page" in project.error(project.read, f"{site.url}/a.txt")


@pytest.mark.parametrize(("name", "data"), [("a.html", PAGE), ("a.txt", b"plain, whatever the server says")])
def test_what_was_asked_for_may_be_called_html(project, site, name, data):
    site.answer = lambda visit: visit.ranged(data, Content_Type="text/html")
    assert project.read(f"{site.url}/{name}", extract="none").texts() == [data.decode()]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize("length", [{}, {"Content_Length": None}])
def test_a_file_with_no_ranges_is_downloaded_once(project, site, small_units, name, length):
    data = ROWS if name == "a.jsonl" else parquet({"text": TEXTS}, row_group_size=20)
    site.answer = lambda visit: visit.reply(200, data, **length)
    built = project.read(f"{site.url}/{name}")
    assert (built.texts(), built.tokenized > 1) == (TEXTS, not length)
    assert (downloads(site), len(site.asked)) == (1, 2)
    assert project.read(f"{site.url}/{name}").up_to_date


def test_copies_lie_under_the_home_and_the_spare_ones_go(site, monkeypatch, tmp_path):
    monkeypatch.setattr(stored_module, "SPARE_FILES", 2)
    monkeypatch.setenv("TOKENMILL_HOME", str(tmp_path))
    site.answer = lambda visit: visit.reply(200, visit.path.encode())
    for number in range(5):
        url = f"{site.url}/{number}.txt"
        with open_bytes(InputFile(url, url, *look_up(Location(url)), url, "text", None)) as stored:
            assert stored.read() == f"/{number}.txt".encode()
    assert {path.read_text() for path in tmp_path.glob("scratch/*/*")} == {"/3.txt", "/4.txt"}
    stored_module.forget_copies()
    assert not list(tmp_path.glob("scratch/*"))


def test_a_slow_download_finishes_and_a_silent_one_starts_again(project, site, monkeypatch, quick_retries):
    monkeypatch.setattr(web, "IDLE_SECONDS", 0.5)

    def answer(visit):
        visit.reply(200, ROWS[:100], Content_Length=len(ROWS))
        if "Range" in visit.headers or downloads(site) == 1:
            return visit.rfile.read()  # until the client gives up
        for start in range(100, len(ROWS), len(ROWS) // 15):
            time.sleep(0.05)
            visit.wfile.write(ROWS[start : start + len(ROWS) // 15])

    site.answer = answer
    assert (project.read(f"{site.url}/a.jsonl").texts(), downloads(site)) == (TEXTS, 2)


def test_a_file_that_changes_before_its_download_is_noticed(project, site):
    site.answer = lambda visit: visit.reply(200, b"text", ETag=f'"{len(site.asked) == 1}"')
    assert "has changed" in project.error(project.read, f"{site.url}/a.txt")


def test_a_server_that_stops_serving_ranges_gives_the_right_bytes(project, site, small_units):
    site.answer = lambda visit: visit.ranged(ROWS) if len(site.asked) == 1 else visit.reply(200, ROWS)
    assert project.read(f"{site.url}/a.jsonl").texts() == TEXTS


@pytest.mark.parametrize(
    ("name", "data", "encoding", "ranges"),
    [
        ("a.jsonl.gz", gzip.compress(ROWS), "gzip", True),
        ("a.jsonl.gz", gzip.compress(ROWS), "x-gzip", False),
        ("a.jsonl.gz", gzip.compress(gzip.compress(ROWS)), "gzip", False),
        ("a.jsonl", gzip.compress(ROWS), "gzip", True),
        ("a.jsonl", zlib.compress(ROWS), "deflate", False),
        ("a.jsonl", ROWS, "UTF-8", True),
    ],
    ids=range(6),
)
def test_a_content_encoding(project, site, small_units, name, data, encoding, ranges):
    header = {"Content_Encoding": encoding}
    site.answer = lambda visit: visit.ranged(data, **header) if ranges else visit.reply(200, data, **header)
    assert project.read(f"{site.url}/{name}").texts() == TEXTS


@pytest.mark.parametrize("redirected", [False, True])
def test_a_signed_url_is_sent_as_typed_and_cached_under_a_fresh_signature(project, site, redirected):
    def answer(visit):
        if visit.path == "/a.jsonl":
            return visit.reply(302, Location=signed)
        return visit.ranged(ROWS) if visit.path == signed else visit.reply(403)

    site.answer = answer
    for number in (0, 1):
        signed = f"/b%3Dc/a.jsonl?X-Amz-Credential=k%2F{number}&X-Amz-Signature=made%2Bup{number}%3D"
        built = project.read(site.url + ("/a.jsonl" if redirected else signed))
        assert (built.texts(), built.tokenized) == (TEXTS, 1 - number)
        assert "made%2Bup" not in json.dumps(built.manifest)


def test_only_a_signature_is_left_out_of_a_key():
    assert stable_url("https://h/a.txt?versionId=2&Expires=1&Signature=x") == "https://h/a.txt?versionId=2"
    assert (
        stable_url("https://h/a.txt?sv=1&se=2&sp=r&sig=x") == stable_url("https://h/a.txt?token=1") == "https://h/a.txt"
    )
    for url in ("https://h/get?token=1", "https://h/a.txt?key=1&st=2", "s3://b/a?sig=1"):
        assert stable_url(url) == url


def test_a_name_with_a_space_a_percent_sign_and_an_accent(project, site):
    site.answer = lambda visit: visit.ranged(visit.path.encode())
    assert project.read(f"{site.url}/100% é.txt").texts() == ["/100%25%20%C3%A9.txt"]


def test_http_proxy(project, site, hub, monkeypatch):
    for name in ("no_proxy", "NO_PROXY", "http_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HTTP_PROXY", site.url)
    url = f"{hub.url}/files/a.jsonl"
    site.answer = lambda visit: visit.ranged(ROWS) if visit.path == url else visit.reply(404)
    assert (project.read(url).texts(), hub.requests) == (TEXTS, [])


def test_a_date_that_is_always_now_builds_and_is_never_trusted(project, site):
    for text in ("one", "two"):
        site.answer = lambda visit, text=text: visit.ranged(
            text.encode(), ETag=None, Last_Modified=formatdate(usegmt=True)
        )
        assert project.read(f"{site.url}/a.txt").texts() == [text]


def test_a_file_that_was_written_just_now_is_cached(project, site, monkeypatch):
    monkeypatch.setattr(web, "TICK_SECONDS", 0)
    written = formatdate(usegmt=True)
    site.answer = lambda visit: visit.ranged(b"one", ETag=None, Last_Modified=written)
    project.read(f"{site.url}/a.txt")
    assert project.read(f"{site.url}/a.txt").up_to_date


def test_a_manifest_rebuilds_with_a_query_in_its_path_and_in_its_where(project, site):
    rows = jsonl([{"text": str(number), "url": f"http://x.org/?id={number}"} for number in range(3)])
    site.answer = lambda visit: visit.ranged(rows) if visit.path == "/a.jsonl?page=2" else visit.reply(404)
    built = project.read(f"{site.url}/a.jsonl?page=2", where='url != "http://x.org/?id=1"')
    elsewhere = {key: str(project.folder / f"another-{key}") for key in ("output", "cache")}
    assert project.run(str(built.folder / "manifest.json"), **elsewhere).texts() == built.texts() == ["0", "2"]
