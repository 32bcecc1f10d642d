"""A loopback stand-in for the Hub that the real `datasets` client talks to. It serves plain files too."""

import hashlib
import io
import json
import re
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import yaml


def parquet(columns, **options):
    sink = io.BytesIO()
    pq.write_table(pa.table(columns), sink, **options)
    return sink.getvalue()


def card(**configs):
    """A README that gives each config's files by split."""
    listed = [
        {"config_name": name, "data_files": [{"split": split, "path": path} for split, path in splits.items()]}
        for name, splits in configs.items()
    ]
    return f"---\n{yaml.safe_dump({'configs': listed})}---\n".encode()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            with suppress(ConnectionError):
                self.wfile.write(body)

    def send_file(self, data, **headers):
        hub, headers = self.server, {"ETag": f'"{self.server.blob(data)}"', **headers}
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")) if hub.ranges else None
        start, end = (int(asked[1]), min(int(asked[2] or len(data)) + 1, len(data))) if asked else (0, len(data))
        if asked:
            headers["Content_Range"] = f"bytes {start}-{end - 1}/{len(data)}"
        fault = hub.fault(self.path, start, end) if self.command == "GET" else None
        if fault == "drop":
            self.close_connection = True
            return self.reply(206 if asked else 200, data[start : (start + end) // 2], Content_Length=end - start)
        if fault:
            return self.reply(fault, **({"RateLimit": '"resolvers";r=0;t=1'} if fault == 429 else {}))
        hub.bytes_sent += (end - start) * (self.command == "GET")
        return self.reply(206 if asked else 200, memoryview(data)[start:end], **headers)

    def do_GET(self):
        hub, address = self.server, urlsplit(self.path)
        hub.requests.append((self.command, path := unquote(address.path), self.headers.get("Authorization")))
        time.sleep(hub.latency)
        if refusal := hub.refusal(path):
            self.close_connection = refusal == "hang up"
            return None if self.close_connection else self.reply(refusal)
        if path.startswith("/files/"):
            return self.send_file(hub.files[path[7:]]) if path[7:] in hub.files else self.reply(404)
        route = re.fullmatch(r"(?:/api)?(?:/datasets)?/([^/]+/[^/]+)/(resolve|revision|tree)/([^/]+)/?(.*)", path)
        if not route or route[1] not in hub.heads:
            return self.reply(404, X_Error_Code="RepoNotFound")
        repo, kind, revision, name = route.groups()
        if hub.token and self.headers.get("Authorization") != f"Bearer {hub.token}":
            return self.reply(401)
        commit = hub.heads[repo] if revision == "main" else revision
        if (files := hub.commits.get(commit)) is None:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        if kind == "revision":
            return self.reply(200, json.dumps({"id": repo, "sha": commit}).encode())
        prefix = name + "/" if name else ""
        if kind == "resolve" and name in files:
            return self.send_file(files[name], X_Repo_Commit=commit)
        if kind == "resolve" or not any(each.startswith(prefix) for each in files):
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        deep, entries = parse_qs(address.query).get("recursive", [""])[0].lower() == "true", {}
        for each, data in files.items():
            steps = each.removeprefix(prefix).split("/") if each.startswith(prefix) else []
            for depth in range(1, len(steps) + 1) if deep else range(1, min(len(steps), 1) + 1):
                entry, is_file = prefix + "/".join(steps[:depth]), depth == len(steps)
                facts = {"type": "file", "size": len(data)} if is_file else {"type": "directory", "size": 0}
                entries[entry] = {"path": entry, "oid": hub.blob(data), **facts}
        return self.reply(200, json.dumps(list(entries.values())).encode())

    do_HEAD = do_GET


class Hub(ThreadingHTTPServer):
    """`fault(path, start, end)` may return a status or "drop", in place of a file's bytes.

    `refusal(path)` may return a status or "hang up", in place of any reply.
    """

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.heads, self.commits, self.files, self._blobs = {}, {}, {}, {}
        self.requests, self.bytes_sent = [], 0
        self.latency, self.token, self.ranges = 0.0, None, True
        self.fault = lambda path, start, end: None
        self.refusal = lambda path: None
        Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def handle_error(self, request, address):
        pass  # a client that hangs up

    def blob(self, data):
        if id(data) not in self._blobs:
            self._blobs[id(data)] = data, hashlib.sha1(data).hexdigest()
        return self._blobs[id(data)][1]

    def push(self, repo, files):
        commit = hashlib.sha1(repr((repo, {name: self.blob(data) for name, data in files.items()})).encode())
        self.heads[repo] = commit.hexdigest()
        self.commits[self.heads[repo]] = files
        return self.heads[repo]

    def environment(self, folder):
        """The client reads these when it is imported, so builds against the stand-in run as commands."""
        return {"HF_ENDPOINT": self.url, "HF_DATASETS_CACHE": f"{folder}/hf", "HF_HUB_CACHE": f"{folder}/hf-hub"}

    def serve_this_process(self, folder, monkeypatch):
        """Set what the clients took from the environment, and spare the tests their waits."""
        import datasets.config
        from huggingface_hub import HfFileSystem, constants, hf_api
        from huggingface_hub.utils import _http

        template = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        for owner, name, value in [
            (constants, "ENDPOINT", self.url),
            (constants, "HUGGINGFACE_CO_URL_TEMPLATE", template),
            (constants, "HF_HUB_CACHE", f"{folder}/hf-hub"),
            (hf_api.api, "endpoint", self.url),
            (datasets.config, "HF_ENDPOINT", self.url),
            (datasets.config, "HUB_DATASETS_URL", self.url + "/datasets/{repo_id}/resolve/{revision}/{path}"),
            (datasets.config, "HF_DATASETS_CACHE", f"{folder}/hf"),
            (_http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None})),
        ]:
            monkeypatch.setattr(owner, name, value)
        HfFileSystem.clear_instance_cache()
        return self

    def close(self):
        self.shutdown()
        self.server_close()
