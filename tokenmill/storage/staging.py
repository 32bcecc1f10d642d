"""A hidden folder in the output, where a build writes before it publishes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tokenmill.storage.home import scratch_folder
from tokenmill.storage.location import Location
from tokenmill.storage.owner import owner_is_dead, owner_name

PREFIX = ".staging-"
#: Another machine's process cannot be asked whether it lives, so its folder goes by age.
ABANDONED_SECONDS = 7 * 24 * 3600
_STARTED = "started"


def clear_staging(folder: Location) -> None:
    """With the uploads that were never completed, which S3 does not list as files but does charge for."""
    if folder.is_s3:
        bucket, key, _ = folder.fs.split_path(folder.path)
        with suppress(OSError):  # listing uploads is a permission of its own
            for upload in folder.fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=key).get("Uploads", []):
                folder.fs.call_s3(
                    "abort_multipart_upload", Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                )
    folder.remove_folder()


def _is_abandoned(folder: Location) -> bool:
    if owner_is_dead(folder.name):
        return True
    started = (folder / _STARTED).read_if_present()
    return bool(started and started.isdigit() and time.time() - int(started) > ABANDONED_SECONDS)


@contextmanager
def staging_folder(root: Location) -> Iterator[Location]:
    """It goes afterwards, as do those of killed builds. A note on this machine leads `cache prune` to it."""
    for name in root.children():
        if name.startswith(PREFIX) and _is_abandoned(root / name):
            clear_staging(root / name)
    folder = root / (PREFIX + owner_name())
    note = scratch_folder() / folder.name
    try:
        note.write(folder.url.encode())
        (folder / _STARTED).write(b"%d" % time.time())
        yield folder
    finally:
        with suppress(Exception):  # the next build tries again
            clear_staging(folder)
            note.remove()
