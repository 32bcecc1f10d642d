"""Pages and WARC records, spelled out by the standard and by no library."""

import base64
import hashlib


def page(text, title="A page", charset=None):
    meta = f'<meta charset="{charset}">' if charset else ""
    menu = "".join(f'<li><a href="/{name}">{name}</a></li>' for name in ("Home", "Shop", "Contact"))
    return (
        f"<!DOCTYPE html><html><head>{meta}<title>{title}</title><script>var tracker = 1;</script></head><body>"
        f"<nav><ul>{menu}</ul></nav><main><article><p>{text}</p></article></main><footer>Imprint</footer></body></html>"
    )


def record(kind, url, block, content_type):
    digest = base64.b32encode(hashlib.sha1(block).digest()).decode()
    head = (
        f"WARC/1.0\r\nWARC-Type: {kind}\r\nWARC-Target-URI: {url}\r\nWARC-Date: 2024-05-06T07:08:09Z\r\n"
        f"WARC-Block-Digest: sha1:{digest}\r\nContent-Type: {content_type}\r\nContent-Length: {len(block)}\r\n\r\n"
    )
    return head.encode() + block + b"\r\n\r\n"


def response(url, body, content_type="text/html; charset=utf-8", status="200 OK", headers=""):
    head = f"HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\n{headers}\r\n"
    block = head.encode() + (body if isinstance(body, bytes) else body.encode())
    return record("response", url, block, "application/http; msgtype=response")


def request(url):
    return record("request", url, b"GET / HTTP/1.1\r\n\r\n", "application/http; msgtype=request")


def crawl(texts, host="example.org"):
    """A request and a response for each text."""
    urls = (f"https://{host}/{number}" for number in range(len(texts)))
    return b"".join(request(url) + response(url, page(text)) for url, text in zip(urls, texts, strict=True))
