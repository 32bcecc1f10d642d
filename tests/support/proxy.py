"""A loopback proxy in front of a loopback S3 server, which lets a test delay, repeat, drop or answer any request."""

import threading
from contextlib import closing, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

_HOP_BY_HOP = {"connection", "content-length", "expect", "transfer-encoding"}


@dataclass(frozen=True)
class Reply:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)


def s3_error(status, code, message="It went wrong."):
    return Reply(status, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode())


@dataclass(frozen=True)
class Request:
    method: str
    target: str
    headers: dict
    body: bytes
    port: int

    @property
    def path(self):
        return unquote(urlsplit(self.target).path)

    @property
    def action(self):
        """S3's name for it, shortened."""
        query, copies = parse_qs(urlsplit(self.target).query, True), "x-amz-copy-source" in self.headers
        if "uploadId" in query:
            return {"POST": "complete", "DELETE": "abort"}.get(self.method, "copy part" if copies else "put part")
        if "uploads" in query and self.method == "POST":
            return "begin"
        return "copy" if copies else self.method.lower()

    def forward(self):
        """The server's reply. The Host header goes on unchanged, since it is signed."""
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.request(self.method, self.target, self.body, self.headers)
            reply = connection.getresponse()
            return Reply(reply.status, reply.read(), {key.lower(): value for key, value in reply.getheaders()})


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError, HTTPException):  # the client was killed
            super().handle()

    def do_GET(self):
        body = self.rfile.read(size := int(self.headers.get("Content-Length", 0)))
        headers = {key.lower(): value for key, value in self.headers.items() if key.lower() not in _HOP_BY_HOP}
        request = Request(self.command, self.path, headers, body, self.server.upstream)
        if len(body) < size or (reply := self.server.answer(request)) is None:
            self.close_connection = True
            return
        self.send_response_only(reply.status)
        for key, value in reply.headers.items():
            if key not in _HOP_BY_HOP:
                self.send_header(key, value)
        self.send_header("Content-Length", reply.headers.get("content-length", len(reply.body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET


class FaultProxy(ThreadingHTTPServer):
    """Set `answer` to a function from a Request to a Reply, or to None to drop the connection."""

    request_queue_size = 128
    block_on_close = False

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.url = upstream_port, f"http://127.0.0.1:{self.server_port}"
        self.heal()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def heal(self):
        self.answer = Request.forward

    def once(self, action, ending, fault):
        """Give the first such request to `fault`. The event is set when it comes."""
        came, first = threading.Event(), threading.Lock()

        def answer(request):
            if request.action == action and request.path.endswith(ending) and first.acquire(blocking=False):
                came.set()
                return fault(request)
            return request.forward()

        self.answer = answer
        return came

    def close(self):
        self.shutdown()
        self.server_close()
