"""Take the signature off a signed URL, so that one file keeps one key."""

import re

from tokenmill.sources.kinds import kind_of

# Only names that are known to choose no content: two files must never share a key.
_SIGNATURE = re.compile(r"x-(amz|goog|oss)-signature|signature|sig", re.IGNORECASE)
_SIGNING = re.compile(
    r"x-(amz|goog|oss)-(algorithm|credential|date|expires|signedheaders|signature|security-token)|signature|expires"
    r"|(aws|oss)accesskeyid|googleaccessid|key-pair-id|policy|sig|s[teivpr]|spr|sip|sk(oid|tid|[tesv])",
    re.IGNORECASE,
)
_BEARER = re.compile(r"(access_)?token|expires", re.IGNORECASE)


def stable_url(url: str) -> str:
    """A signed URL less its signature, which is new each time that the same file is asked for."""
    address, _, query = url.partition("?")
    if not query or not url.lower().startswith(("http://", "https://")):
        return url
    fields = [(field.partition("=")[0], field) for field in query.split("&")]
    if any(_SIGNATURE.fullmatch(name) for name, _ in fields):
        passing = _SIGNING
    elif kind_of(address)[0]:  # where the path names no file, a token may be what does
        passing = _BEARER
    else:
        return url
    kept = "&".join(field for name, field in fields if not passing.fullmatch(name))
    return f"{address}?{kept}" if kept else address
