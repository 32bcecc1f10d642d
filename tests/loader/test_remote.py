import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import chain, islice

import numpy as np
import pytest

from tests.loader.builds import counting, first_ids, upload, write_build, write_mixed, write_packed
from tests.support.servers import wait_for
from tokenmill.errors import TokenmillError, TransientError
from tokenmill.loader import Loader, TokenStore
from tokenmill.loader import loader as loader_module
from tokenmill.storage.pinned import remote


@pytest.fixture(autouse=True)
def small_and_quick(monkeypatch):
    monkeypatch.setattr(remote, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(remote, "CACHE_BLOCKS", 4)
    monkeypatch.setattr(remote, "OPEN_BACKOFF", (0, 0))
    monkeypatch.setattr(remote, "READ_BACKOFF", (0, 0))
    monkeypatch.setattr(loader_module, "GROUP_TOKENS", 500)


@pytest.fixture
def server(tmp_path):
    """Serves tmp_path by ranges, notes each one, and answers the next of them with `faults`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            file, status = tmp_path / self.path.lstrip("/"), 200
            if not file.is_file():
                return self.send_error(404)
            data, fault = file.read_bytes(), None
            if asked := self.headers["Range"]:
                first, last = map(int, asked.removeprefix("bytes=").split("-"))
                served.ranges.append((first, last + 1))
                fault = served.faults.pop() if served.faults else None
                if isinstance(fault, int):
                    return self.send_error(fault)
                if fault != "whole":
                    data, status = data[first : last + 1], 206
            self.send_response(status)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(data[:3] if fault == "cut" else data)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as served:
        served.url, served.ranges, served.faults = f"http://127.0.0.1:{served.server_port}", [], []
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        served.shutdown()


@pytest.mark.parametrize("order", ["curriculum", "shuffled"])
def test_a_packed_build_on_s3_gives_what_it_gives_on_disk(tmp_path, s3, s3_server, order):
    documents = [[*range(1, size), 0] for size in range(2, 90, 3)]
    write_packed(tmp_path, documents, 64, shard_tokens=640)
    upload(tmp_path, s3, s3_server.fs)
    options = {"batch_size": 4, "seq_len": 64, "order": order, "boundaries": True}
    np.testing.assert_equal(list(Loader(s3, **options)), list(Loader(tmp_path, **options)))
    assert TokenStore(s3)[-1].tolist() == documents[-1]


def test_masks_and_sources_of_a_blend_of_s3_and_http(tmp_path, s3, s3_server, server):
    write_mixed(tmp_path / "a", random.Random(0), 13, shard_tokens=300)
    write_mixed(tmp_path / "b", random.Random(1), 13, first=2000, packed=True)

    def batches(a, b):
        options = {"order": "stages", "sources": True, "mask_documents": {a: [3], b: [5]}}
        return list(Loader({a: 2, b: 1}, batch_size=20, seq_len=13, **options))

    remote = batches(upload(tmp_path / "a", s3, s3_server.fs), f"{server.url}/b")
    np.testing.assert_equal(remote, batches(tmp_path / "a", tmp_path / "b"))


def test_raw_shards_and_latest_json_on_s3(tmp_path, s3, s3_server):
    upload(write_build(tmp_path, counting(11)), f"{s3}/builds/one", s3_server.fs)
    s3_server.fs.pipe_file(f"{s3}/builds/latest.json", b'{"id": "x", "path": "one"}')
    s3_server.fs.pipe({f"{s3}/raw/{n}.bin": counting(n + 11, n).astype("<u2").tobytes() for n in (100, 200)})
    shape = {"batch_size": 1, "seq_len": 10, "order": "sequential"}
    assert first_ids(Loader(f"{s3}/builds", **shape)) == [[0]]
    assert first_ids(Loader(f"{s3}/raw", dtype="uint16", **shape)) == [[100], [200]]
    with pytest.raises(TokenmillError, match="there is no build"):
        Loader(f"{s3}/none", **shape)


@pytest.mark.parametrize("new_tokens", [10_001, 100])
def test_a_build_replaced_on_s3_gives_old_tokens_and_then_an_error(tmp_path, s3, s3_server, new_tokens):
    upload(write_build(tmp_path, counting(10_001)), s3, s3_server.fs)
    loader = Loader(s3, batch_size=5, seq_len=20, order="sequential")
    seen = [y for _, y in islice(loader, 2)]
    upload(write_build(tmp_path, counting(20_000 + new_tokens, 20_000)), s3, s3_server.fs)
    with pytest.raises(TokenmillError, match=r"train\.bin was replaced"):
        for _, y in loader:
            seen.append(y)
    assert np.ravel(seen).tolist() == list(range(1, 100 * len(seen) + 1))


def test_a_pass_reads_ahead_and_fetches_little_twice_through_a_bounded_cache(tmp_path, server):
    write_build(tmp_path, counting(10_001))
    loader = Loader(server.url, batch_size=20, seq_len=20)
    assert server.ranges == []
    seen = first_ids(islice(loader, 1))
    wait_for(lambda: max(end for _, end in server.ranges) > 2000, "the read-ahead")
    assert max(end for _, end in server.ranges) <= 4000
    assert sorted(chain(*seen, *first_ids(loader))) == list(range(0, 10_000, 20))
    assert sum(end - start for start, end in server.ranges) < 1.05 * 20_002
    server.ranges.clear()
    assert len(list(loader)) == 25 and (0, 1000) in server.ranges  # the cache had let go of it


@pytest.mark.parametrize("shard_tokens", [None, 4000])
def test_scattered_windows_fetch_no_more_than_themselves(tmp_path, server, shard_tokens):
    write_build(tmp_path, counting(60_001), shard_tokens=shard_tokens)
    with Loader(server.url, batch_size=8, seq_len=50, order="shuffled", rank=0, world_size=150) as loader:
        [(x, y)] = loader
    assert np.array_equal(y, x + 1)
    assert [end - start for start, end in server.ranges] == [102] * 8


def test_transient_faults_are_retried_and_an_outage_loses_no_batch(tmp_path, server):
    write_build(tmp_path, counting(401))
    expected = first_ids(Loader(tmp_path, batch_size=2, seq_len=20))
    server.faults += [503, "cut"]
    assert first_ids(Loader(server.url, batch_size=2, seq_len=20)) == expected
    assert len(server.ranges) == 3

    loader = Loader(server.url, batch_size=2, seq_len=20)
    server.faults += [500, 429, 520]
    with pytest.raises(TransientError, match="after 3 attempts"):
        loader.get_batch()
    assert first_ids(loader) == expected


@pytest.mark.parametrize(
    ("fault", "message"), [(403, "Check the URL and credentials"), (501, "HTTP 501"), ("whole", "byte ranges")]
)
def test_permanent_faults_are_not_retried(tmp_path, server, fault, message):
    write_build(tmp_path, counting(2001))
    server.faults.append(fault)
    with pytest.raises(TokenmillError, match=message):
        Loader(server.url, batch_size=1, seq_len=20, order="sequential").get_batch()
    assert len(server.ranges) == 1


@pytest.mark.slow
def test_a_loader_outlasts_a_restart_of_the_s3_server(tmp_path, s3, s3_server, monkeypatch):
    if not s3_server.durable:
        pytest.skip("needs TOKENMILL_TEST_S3=seaweedfs")
    monkeypatch.setattr(remote, "READ_BACKOFF", (1,) * 90)
    upload(write_build(tmp_path, counting(10_001)), s3, s3_server.fs)
    loader = Loader(s3, batch_size=5, seq_len=20)
    seen = first_ids(islice(loader, 2))
    s3_server.kill()
    restart = threading.Timer(1, s3_server.start)
    restart.start()
    try:
        seen += first_ids(loader)
    finally:
        restart.join()
    assert seen == first_ids(Loader(tmp_path, batch_size=5, seq_len=20))
