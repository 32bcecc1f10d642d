"""Tell transient faults from permanent ones, and retry the first kind with backoff."""

import errno
import logging
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from typing import Any, TypeVar

from tokenmill.concurrency import pause
from tokenmill.errors import TokenmillError, TransientError, redact

T = TypeVar("T")
log = logging.getLogger("tokenmill")

BACKOFF_SECONDS = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
#: How long one request may wait out rate limits. The Hub's window lasts 300 s.
RATE_LIMIT_SECONDS = 1000.0
#: botocore's own limit. s3fs cuts it to 15 s, and a server may be silent for longer while it copies.
SILENCE_SECONDS = 60

# A proxy adds server errors of its own, such as 520. Not implemented, wrong version and out of space stay so.
_STATUSES = {408, 425, 429, *range(500, 600)} - {501, 505, 507}
# Matched by name, so that judging an error imports no HTTP client.
_NETWORK_ERRORS = {
    "ClientConnectionError",  # aiohttp
    "ClientPayloadError",
    "ConnectionError",  # the built-in, and botocore's
    "FSTimeoutError",
    "HTTPClientError",  # botocore
    "IncompleteRead",
    "IncompleteReadError",
    "ResponseParserError",  # botocore, on a reply that was cut
    "ResponseStreamingError",
    "TimeoutError",
    "TransportError",  # httpx
}
_ADVICE = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "Free some space"),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "Check the permissions"),
    **dict.fromkeys((errno.EMFILE, errno.ENFILE), "Allow more open files with ulimit -n"),
}


def s3_config() -> dict[str, Any]:
    """Return botocore's settings: one attempt a request, since `retrying` does the rest. botocore changes the dict."""
    return {"retries": {"total_max_attempts": 1}, "max_pool_connections": 64, "read_timeout": SILENCE_SECONDS}


def http_config() -> dict[str, Any]:
    """Honour HTTP_PROXY, and give up only on silence: aiohttp would cut any download at five minutes."""
    from aiohttp import ClientTimeout

    return {"trust_env": True, "timeout": ClientTimeout(sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS)}


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _response(error: BaseException) -> tuple[int | None, Any]:
    """Find the HTTP status and headers behind an error of aiohttp, httpx, botocore or gcsfs."""
    for cause in causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            metadata = response.get("ResponseMetadata", {})
            return metadata.get("HTTPStatusCode"), metadata.get("HTTPHeaders", {})
        own = "code" if type(cause).__name__ == "HttpError" else "status"  # aiohttp gives a cut reply the code 400
        for holder, name in ((response, "status_code"), (cause, own)):
            if isinstance(status := getattr(holder, name, None), int):
                return status, getattr(holder, "headers", None) or {}
    return None, {}


def http_status(error: BaseException) -> int | None:
    return _response(error)[0]


def _s3_reply(error: BaseException) -> dict[str, Any] | None:
    """Find the S3 server's answer, as botocore parsed it."""
    replies = (getattr(cause, "response", None) for cause in causes(error))
    return next((reply for reply in replies if isinstance(reply, dict) and "Error" in reply), None)


def _botocore_would_retry(reply: dict[str, Any]) -> bool:
    """Ask botocore whether a fault may pass. S3 gives some that do, such as RequestTimeout, the status 400."""
    from botocore.retries import standard

    context = standard.RetryContext(attempt_number=1, parsed_response=reply)
    rules = standard.TransientRetryableChecker(), standard.ThrottledRetryableChecker()
    return any(rule.is_retryable(context) for rule in rules)


def is_transient(error: BaseException) -> bool:
    if isinstance(error, TokenmillError):
        return isinstance(error, TransientError)
    if (reply := _s3_reply(error)) and _botocore_would_retry(reply):
        return True
    if (status := http_status(error)) is not None and status >= 400:
        return status in _STATUSES
    return any(
        getattr(cause, "errno", None) == errno.EBUSY  # s3fs's word for SlowDown
        or not _NETWORK_ERRORS.isdisjoint(kind.__name__ for kind in type(cause).__mro__)
        for cause in causes(error)
    )


def describe(error: BaseException) -> str:
    """Return one line on an error from another library."""
    status = http_status(error)
    if status is not None and status >= 400:
        told = (_s3_reply(error) or {}).get("Error", {})
        if (code := told.get("Code") or str(status)) == str(status):
            return f"HTTP {status}"
        return redact(" ".join(f"HTTP {status} {code}: {told.get('Message') or ''}".split())).rstrip(".:")
    *_, root = causes(error)
    lines = redact(getattr(root, "strerror", None) or str(root)).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(root).__name__


def advice(error: OSError, otherwise: str = "") -> str:
    """Return a sentence on what the user can do about an error of the system, or nothing where its number says none."""
    return f" {_ADVICE[error.errno]}{otherwise}." if error.errno in _ADVICE else ""


def http_date(text: str) -> float | None:
    from email.utils import mktime_tz, parsedate_tz

    with suppress(ValueError, OverflowError):
        if parsed := parsedate_tz(text):
            return mktime_tz(parsed)
    return None


def _asked_wait(error: BaseException) -> float | None:
    _, headers = _response(error)
    told = re.search(r"\bt=(\d+)", headers.get("ratelimit", "")) if http_status(error) == 429 else None
    told = told or re.fullmatch(r"(\d+)", headers.get("retry-after", ""))
    if told:
        return max(float(told[1]), BACKOFF_SECONDS[0])
    if (until := http_date(headers.get("retry-after", ""))) is None:
        return None
    now = http_date(headers.get("date", "")) or time.time()  # the server's clock, since ours may differ
    return max(until - now, BACKOFF_SECONDS[0])


def retrying(
    action: Callable[[], T],
    what: str,
    waits: Sequence[float] | None = None,
    may_pass: Callable[[BaseException], bool] = is_transient,
) -> T:
    """Run `action` until it works. Permanent errors pass through; transient ones end as `TransientError`."""
    backoff = iter(waits or BACKOFF_SECONDS)
    rate_limited = 0.0
    for attempt in count(1):
        try:
            return action()
        except Exception as error:
            if isinstance(error, TokenmillError) or not may_pass(error):
                raise
            cause, wait = describe(error), _asked_wait(error)
        rate_limited += wait or 0
        if wait is None or rate_limited > RATE_LIMIT_SECONDS:
            wait = next(backoff, None)
        if wait is None:
            break
        log.warning("%s: %s. Retry %d in %g s.", redact(what), cause, attempt, wait)
        pause(wait)
    raise TransientError(f"{what}: {cause}, after {attempt} attempts. Check the connection and run again.")
