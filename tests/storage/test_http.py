"""A plain web server is not S3: it may name no version, ask for a pause by the date, or sit behind a proxy."""

import threading
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import numpy as np
import pytest

from tests.storage.swaps import Edition
from tokenmill.errors import TokenmillError
from tokenmill.loader import Loader
from tokenmill.loader import loader as loader_module
from tokenmill.storage import retry
from tokenmill.storage.location import Location
from tokenmill.storage.pinned import remote


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves tmp_path by ranges, with only the headers that `extra` gives."""
    monkeypatch.setattr(remote, "BLOCK_BYTES", 50_000)
    monkeypatch.setattr(remote, "CACHE_BLOCKS", 1)
    monkeypatch.setattr(loader_module, "GROUP_TOKENS", 5000)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            served.asked.append(self.path)
            file = tmp_path / self.path.partition("?")[0].rpartition("/")[2]
            status, data = (served.statuses or [200]).pop(), file.read_bytes() if file.is_file() else None
            if data and (asked := self.headers["Range"]):
                first, last = map(int, asked.removeprefix("bytes=").split("-"))
                status, data = 206, data[first : last + 1]
            self.send_response_only(404 if data is None else status)
            for key, value in {"Content-Length": len(data or b""), **served.extra()}.items():
                self.send_header(key, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(data or b"")

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.url, served.asked, served.statuses = f"http://127.0.0.1:{served.server_port}", [], []
        served.extra = dict
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        served.shutdown()


@pytest.mark.parametrize("replaced", ["the build", "its tokens first", "raw tokens", "the build, within a second"])
def test_tokens_replaced_on_a_server_that_names_no_version_are_not_mixed(tmp_path, server, replaced):
    old, new, raw = Edition(1, 100_000), Edition(2, 100_000), replaced == "raw tokens"
    old.publish(tmp_path)
    if raw:
        (tmp_path / "manifest.json").unlink()
    if "second" in replaced:
        server.extra = lambda: {"Last-Modified": formatdate(1e9, usegmt=True)}
    loader = Loader(server.url + "/train.bin" * raw, batch_size=1, seq_len=1000, order="sequential", dtype="uint16")
    seen = [loader.get_batch()[0]]
    if "build" in replaced:
        new.publish(tmp_path)
    else:
        (Location.of(tmp_path) / "train.bin").write(new.files["train.bin"])
    with pytest.raises(TokenmillError, match="was replaced"):
        seen.extend(x for x, _ in loader)
    assert np.unique(seen).tolist() == [1]


def test_a_build_is_read_from_a_server_whose_date_is_always_now(tmp_path, server):
    Edition(1, 30_001).publish(tmp_path)
    seconds = count()
    server.extra = lambda: {"Last-Modified": formatdate(remote.time.time() + next(seconds), usegmt=True)}
    assert len(list(Loader(server.url, batch_size=1, seq_len=1000))) == 30


@pytest.mark.parametrize(
    ("told", "waited"), [(formatdate(1e9 + 42, usegmt=True), 42), (formatdate(5, usegmt=True), 0.25), ("soon", 0.25)]
)
def test_retry_after_as_a_date_is_counted_by_the_server_s_clock(tmp_path, server, monkeypatch, told, waited):
    (tmp_path / "a").write_text("a")
    waits, server.statuses = [], [503]
    server.extra = lambda: {"Date": formatdate(1e9, usegmt=True), "Retry-After": told}
    monkeypatch.setattr(retry, "pause", waits.append)
    assert Location(f"{server.url}/a").read() == b"a"
    assert waits == [waited]


def test_a_signed_url_is_sent_as_typed_and_through_the_proxy(tmp_path, server, monkeypatch):
    (tmp_path / "a").write_text("a")
    monkeypatch.setenv("http_proxy", server.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    url = f"{server.url}/a?signature=b%2Fc%3D/"
    assert Location.of(url).read() == b"a"
    assert server.asked == [url]  # only a proxy is told the host
