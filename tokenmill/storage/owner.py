"""Names that say which process left a thing behind, so that a killed run's leftovers can be cleared at once."""

import hashlib
import os
import re
import socket
import uuid
from contextlib import suppress
from functools import cache

_OWNER = re.compile(r"([0-9a-f]{8})-(\d+)-[0-9a-f]{12}$")


@cache
def _machine() -> str:
    """Containers may share a host name, and then their process ids mean nothing to each other."""
    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return hashlib.sha256(f"{socket.gethostname()} {namespace}".encode()).hexdigest()[:8]


def owner_name() -> str:
    return f"{_machine()}-{os.getpid()}-{uuid.uuid4().hex[:12]}"


def owner_is_dead(name: str) -> bool:
    """True only when it is certain: the name ends with an `owner_name` of this machine, whose process is gone."""
    import psutil

    match = _OWNER.search(name)
    if not match or match[1] != _machine():
        return False
    try:
        return psutil.Process(int(match[2])).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
