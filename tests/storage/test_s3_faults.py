"""Publishing to a real S3 server through a proxy that misbehaves."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.storage.swaps import Edition, output_at, uploads
from tests.support.proxy import s3_error
from tokenmill.errors import TokenmillError, TransientError
from tokenmill.loader import Loader
from tokenmill.packing.publish import finish_swap
from tokenmill.storage import retry, staging
from tokenmill.storage import s3 as s3_module
from tokenmill.storage.location import Location

#: Tokens that take two requests, of the least size that S3 allows.
LARGE = 3 << 20


@pytest.fixture(autouse=True)
def small_requests(monkeypatch):
    monkeypatch.setattr(s3_module, "UPLOAD_BYTES", 5 << 20)
    monkeypatch.setattr(s3_module, "COPY_BYTES", 5 << 20)


def first_id(url):
    return Loader(url, batch_size=1, seq_len=8).get_batch()[0][0, 0]


@contextmanager
def asleep(proxy, action, name, publish):
    """Run `publish` up to that request. It and its heartbeat stay there until the block ends."""
    fell_asleep, woken, claims = threading.Event(), threading.Event(), []

    def answer(request):
        if ".lock-" in request.path and not claims:
            claims.append(request.path.removesuffix(".token"))
        own = request.action == action and request.path.endswith(name) and not fell_asleep.is_set()
        if own or (fell_asleep.is_set() and request.action == "put" and request.path == claims[0]):
            fell_asleep.set()
            woken.wait(60)
        return request.forward()

    proxy.answer = answer
    with ThreadPoolExecutor(1) as thread:
        sleeper = thread.submit(publish)
        try:
            assert fell_asleep.wait(60)
            yield
        finally:
            woken.set()
        with pytest.raises(TransientError, match=r"lost the lock|cancelled the upload"):
            sleeper.result()


@pytest.mark.parametrize(
    ("action", "name", "tokens"),
    [("copy", "/manifest.json", 500), ("copy", "/train.bin", 500), ("complete", "/build/train.bin", LARGE)],
)
def test_a_writer_that_lost_its_lock_changes_nothing(proxy, s3, s3_server, monkeypatch, action, name, tokens):
    monkeypatch.setattr(staging, "LEASE_SECONDS", 0.5)
    url, late, winner = f"{s3}/build", Edition(1, tokens), Edition(2, tokens)
    with asleep(proxy, action, name, lambda: late.publish(url)):
        winner.publish(url)
    assert winner.is_all_there_is(url)
    assert not uploads(s3, s3_server)


def test_a_copy_that_the_server_finishes_late_is_noticed(proxy, s3):
    """Its sample is that of the right file: only the label tells."""
    right = Edition(1, 9 << 20)
    right.publish(s3)
    wrong = bytearray(right.files["train.bin"])
    wrong[1 << 20] = 9
    (Location(s3) / "late").write(wrong)
    s3_module.copy_object(Location(s3) / "late", Location(s3) / "train.bin", len(wrong), "0" * 64)
    with pytest.raises(TokenmillError, match=r"train\.bin is not the file that its manifest describes"):
        first_id(s3)
    assert output_at(s3).current() is None


def test_a_copy_fits_the_limit_on_requests_and_sends_them_side_by_side(proxy, s3, monkeypatch):
    monkeypatch.setattr(s3_module, "MAX_REQUESTS", 2)
    monkeypatch.setattr(s3_module, "UPLOAD_BYTES", 16 << 20)
    together, ranges = threading.Barrier(2), []

    def answer(request):
        if request.action == "copy part":
            ranges.append(request.headers["x-amz-copy-source-range"])
            together.wait(20)
        return request.forward()

    proxy.answer = answer
    (edition := Edition(1, 2 * LARGE)).publish(s3)
    assert sorted(ranges) == ["bytes=0-6291455", "bytes=6291456-12582911"]
    assert edition.is_all_there_is(s3)


@pytest.mark.parametrize(
    ("action", "ending", "fault"),
    [
        ("copy", "/val.bin", lambda request: s3_error(400, "RequestTimeout")),
        ("copy", "/val.bin", lambda request: s3_error(200, "InternalError")),
        ("copy part", "/build/train.bin", lambda request: s3_error(400, "Throttling")),
        ("complete", "/build/train.bin", lambda request: request.forward() and s3_error(404, "NoSuchUpload")),
        ("complete", "/train.bin", lambda request: request.forward() and s3_error(404, "NoSuchUpload")),
        ("complete", "/train.bin", lambda request: request.forward() and None),
        ("begin", "/build/train.bin", lambda request: request.forward() and None),
    ],
)
def test_a_passing_fault_or_a_lost_reply_costs_nothing(proxy, s3, s3_server, action, ending, fault):
    came = proxy.once(action, ending, fault)
    (edition := Edition(1, 500 if action == "copy" else LARGE)).publish(f"{s3}/build")
    assert came.is_set() and edition.is_all_there_is(f"{s3}/build")
    assert not uploads(s3, s3_server)


def test_an_upload_that_is_gone_is_not_taken_for_the_older_file_of_its_size(proxy, s3):
    Edition(1, LARGE).publish(f"{s3}/build")
    proxy.once("complete", "/build/train.bin", lambda request: s3_error(404, "NoSuchUpload"))
    with pytest.raises(TransientError, match="cancelled the upload"):
        Edition(2, LARGE).publish(f"{s3}/build")


@pytest.mark.parametrize("place", ["", "/{id}"])
def test_a_failed_swap_is_finished_from_its_staged_files(proxy, s3, place):
    old, new, copied = Edition(1), Edition(2, without=["report.html"]), []
    old.publish(s3 + place)
    proxy.once("copy", "/train.bin", lambda request: s3_error(403, "AccessDenied"))
    with pytest.raises(PermissionError):
        new.publish(s3 + place)
    if place:
        assert first_id(s3) == 1
    else:
        with pytest.raises(TokenmillError, match="stopped while publishing"):
            first_id(s3)
    assert finish_swap(output_at(s3 + place), old.fingerprint) is None

    proxy.answer = lambda request: copied.append(request.action == "copy" and request.path) or request.forward()
    folder, manifest = finish_swap(output_at(s3 + place), new.fingerprint)
    assert manifest == new.manifest and new.is_all_there_is(folder.url) and first_id(s3) == 2
    names = {path.rpartition("/")[2] for path in copied if path}
    assert "train.bin" in names and (place or "tokenizer.json" not in names)  # that one is in place already
    assert not staging.staging_folders(Location(s3))
    assert finish_swap(output_at(s3 + place), new.fingerprint) is None


def test_a_slow_heartbeat_keeps_the_lock_and_a_silent_copy_is_waited_for(proxy, s3, monkeypatch):
    monkeypatch.setattr(staging, "LEASE_SECONDS", 0.5)
    copies = []

    def answer(request):
        slow_copy = request.action == "copy" and request.path.endswith("/train.bin")
        copies.extend([1] * slow_copy)
        if slow_copy or (".lock-" in request.path and len(request.body) == 2):
            time.sleep(0.7)
        return request.forward()

    proxy.answer = answer
    (edition := Edition(1)).publish(s3)
    assert copies == [1] and edition.is_all_there_is(s3)
    assert Location(s3).fs.s3.meta.config.read_timeout >= 60


def test_ctrl_c_aborts_the_copy_at_once_and_keeps_the_staged_files(proxy, s3, s3_server):
    over = threading.Event()

    def interrupt(request):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        over.wait(60)

    proxy.once("copy part", "/train.bin", interrupt)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            (edition := Edition(1, LARGE)).publish(s3)
        assert not uploads(s3, s3_server)
    finally:
        over.set()
        signal.signal(signal.SIGINT, handler)
    assert finish_swap(output_at(s3), edition.fingerprint) and edition.is_all_there_is(s3)


def test_clearing_a_killed_swap_aborts_its_copy_and_no_other_upload(proxy, s3, s3_server):
    def answer(request):
        return s3_error(403, "AccessDenied") if request.action in ("copy part", "abort") else request.forward()

    proxy.answer = answer
    with pytest.raises(PermissionError):
        Edition(1, LARGE).publish(s3)
    proxy.heal()
    s3_server.fs.call_s3("create_multipart_upload", Bucket="tests", Key=f"{s3.split('/')[-1]}/theirs.bin")
    assert len(uploads(s3, s3_server)) == 2
    staging.clear_staging(*staging.staging_folders(Location(s3)))
    assert [upload["Key"].split("/")[-1] for upload in uploads(s3, s3_server)] == ["theirs.bin"]


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (403, "RequestTimeTooSkewed", "The difference between the request time and the current time is too large"),
        (400, "ExpiredToken", "The provided token has expired"),
    ],
)
def test_a_refusal_is_told_in_the_server_s_own_words(project, proxy, s3, status, code, message):
    proxy.answer = lambda request: s3_error(status, code, message + ".")
    said = f"HTTP {status} {code}: {message}"
    assert said in project.error(project.build, {"a": project.write("a.jsonl", ["one"])}, output=s3)
    assert said in project.error(project.build, {"a": f"{s3}/a.jsonl"})
    assert said in project.error(first_id, s3)
    with pytest.raises(OSError) as refused:
        (Location(s3) / "a").size()
    assert retry.describe(refused.value) == said
