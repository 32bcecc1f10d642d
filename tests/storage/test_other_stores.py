"""Stores and mounts that lack something which Amazon's S3 and a local disk have."""

import errno
import fcntl
import os
import threading

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from tests.support.project import sentences
from tests.support.proxy import Reply, s3_error
from tokenmill.audit.verify import verify
from tokenmill.storage import retry
from tokenmill.storage import s3 as s3_module
from tokenmill.storage.location import Location
from tokenmill.storage.sync import try_lock


@pytest.mark.parametrize("lacking", [["copy part"], ["copy part", "copy"]])
def test_a_store_that_cannot_copy_still_publishes(project, proxy, s3, s3_server, monkeypatch, lacking):
    monkeypatch.setattr(s3_module, "COPY_BYTES", 1000)
    refused = []

    def answer(request):
        refused.extend([request.action] * (request.action in lacking))
        return s3_error(501, "NotImplemented") if request.action in lacking else request.forward()

    proxy.answer, sources = answer, {"a": project.write("a.jsonl", sentences(50))}
    project.build(sources, output=s3)
    assert s3_server.fs.cat_file(f"{s3}/train.bin") == project.build(sources).data()
    assert set(refused) == set(lacking) and verify(s3)


class SlowCopies(MemoryFileSystem):
    """Answers a copy at once with an empty file, as Azure does, and needs the source until the copy is done."""

    protocol = "slowcopies"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("slowcopies://"))

    def cp_file(self, source, target, **options):
        self.pipe_file(target, b"")
        threading.Timer(0.05, lambda: self.exists(source) and self.pipe_file(target, self.cat_file(source))).start()


class NoCopies(SlowCopies):
    def cp_file(self, source, target, **options):
        raise NotImplementedError


@pytest.mark.parametrize("store", [SlowCopies, NoCopies])
def test_a_staged_file_stays_until_its_copy_is_whole(project, tmp_path, store):
    fsspec.register_implementation("slowcopies", store, clobber=True)
    sources, output = {"a": project.write("a.jsonl", sentences(50))}, f"slowcopies://{tmp_path.name}"
    project.build(sources, output=output)
    assert Location(f"{output}/train.bin").read() == project.build(sources).data()


def test_a_url_keeps_its_host(project):
    servers = pytest.importorskip("pyftpdlib.servers")
    from pyftpdlib.handlers import FTPHandler

    project.write("served/a.jsonl", ["over ftp"])
    FTPHandler.authorizer.add_anonymous(str(project.folder / "served"))
    server = servers.ThreadedFTPServer(("127.0.0.1", 0), FTPHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        assert project.read(f"ftp://127.0.0.1:{server.address[1]}/a.jsonl").texts() == ["over ftp"]
    finally:
        server.close_all()


def test_with_no_keys_requests_go_unsigned_and_a_users_settings_stay(proxy, monkeypatch, tmp_path):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    for name in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE"):
        monkeypatch.setenv(name, str(tmp_path / "none"))
    monkeypatch.setitem(fsspec.config.conf, "s3", {"config_kwargs": {"user_agent_extra": "my-lab"}})
    seen = []
    proxy.answer = lambda request: seen.append(request.headers) or Reply(200, b"public")
    assert Location("s3://open/a.txt").read() == b"public"
    assert "authorization" not in seen[0] and "my-lab" in seen[0]["user-agent"]


@pytest.mark.parametrize("number", [errno.EPERM, errno.ENOSYS])
def test_a_mount_without_modes_or_locks_builds(project, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "chmod", refuse)
    monkeypatch.setattr(fcntl, "flock", refuse)
    assert project.read("a.jsonl", ["one"]).texts() == ["one"]
    with open(project.folder / "lock", "w") as file:
        assert try_lock(file)


def test_googles_errors_are_judged_by_their_code_and_no_folder_is_made():
    errors = [type("HttpError", (Exception,), {"code": code})() for code in (503, 429, 403)]
    assert list(map(retry.is_transient, errors)) == [True, True, False]
    Location("gs://bucket/folder").make_folder()  # it would fail here, with no gcsfs
