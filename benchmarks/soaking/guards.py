"""What the soak changes inside a builder: its clocks and request sizes, and on request a guard that it takes out."""

from collections.abc import Callable

from tokenmill.packing import publish
from tokenmill.storage import retry, s3, staging

LEASE_SECONDS = 1.0
#: The least that S3 allows, so that a few megabytes are uploaded and copied in several requests.
REQUEST_BYTES = 5 << 20


def scale_down() -> None:
    staging.LEASE_SECONDS = LEASE_SECONDS
    retry.BACKOFF_SECONDS = (0.02,) * len(retry.BACKOFF_SECONDS)
    s3.UPLOAD_BYTES = s3.COPY_BYTES = REQUEST_BYTES


def _without_fence() -> None:
    """Whoever takes a lock over leaves its last holder the files that it had yet to move."""
    publish._fence = lambda *_: None
    sweep = staging.clear_abandoned  # so that what shows is the harm, and not those files once their owner is dead
    staging.clear_abandoned = lambda root, keep_swaps: sweep(root, keep_swaps=False)


def _without_sweep() -> None:
    """A build leaves alone what killed ones left."""
    staging.clear_abandoned = publish.clear_abandoned = lambda *_, **__: None


GUARDS: dict[str, Callable[[], None]] = {"fence": _without_fence, "sweep": _without_sweep}
