"""Hold a list of domains as sorted hashes, at eight bytes each, and find the URLs that lie in one."""

import io
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import xxhash

from tokenmill.digest import cache_key
from tokenmill.errors import TokenmillError
from tokenmill.inputs.files import open_stream
from tokenmill.inputs.units import InputFile, kind_of
from tokenmill.plan.side_files import SideFile, kept_at
from tokenmill.sources.faults import blamed_on
from tokenmill.sources.reading import Reading
from tokenmill.storage.location import home

_HOST = re.compile(r"\s*(?:[\w+.-]+://|//)?(?:[^/?#\\]*@)?(\[[^\]]*\]|[^/?#:\\\s]*)")
#: A domain, as a plain list, a hosts file or an ad blocker's list spells it.
_LINE = re.compile(r"(?:(?:0\.0\.0\.0|127\.0\.0\.1)\s+|\|\||\*?\.|https?://)?([\w.-]+)[/^]?\s*(?:#.*)?")


def _plain(domain: str) -> str:
    domain = domain.lower().strip(".")
    with suppress(UnicodeError):
        return domain if domain.isascii() else domain.encode("idna").decode()
    return domain


def _hashes(domains: Iterable[str]) -> np.ndarray:
    return np.fromiter((xxhash.xxh3_64_intdigest(each.encode(errors="replace")) for each in domains), np.uint64)


def _listed(file: SideFile) -> Iterator[str]:
    stored = InputFile(file.name, file.local_path(), 0, "unknown", "", "text", kind_of(file.name)[1])
    with blamed_on(stored, Reading()), open_stream(stored) as stream:
        for number, line in enumerate(map(str.strip, io.TextIOWrapper(stream, "utf-8-sig")), 1):
            if found := _LINE.fullmatch(line):
                yield _plain(found[1])
            elif line and not line.startswith(("#", "!", "[")):
                raise TokenmillError(
                    f'{file.name}, line {number}: "{line[:80]}" is no domain. Write one a line, as in example.com.'
                )


@lru_cache(8)
def domain_hashes(file: SideFile) -> np.ndarray:
    """Read a list once on each machine, whose processes then share the hashes."""
    kept = kept_at(home(), cache_key("domains", file))
    if kept.size() is None:
        if not len(hashes := np.sort(_hashes(_listed(file)))):
            raise TokenmillError(f"{file.name} lists no domain. Get it again, or take it out of block_domains.")
        kept.write(hashes, durable=True)
    os.utime(kept.url)  # pruning goes by last use
    return np.memmap(kept.url, np.uint64, "r")


def _with_parents(url: Any) -> list[str]:
    host = _HOST.match(url) if isinstance(url, str) else None
    steps = _plain(host[1])[-253:].split(".") if host else []
    return [".".join(steps[first:]) for first in range(len(steps))]


def are_blocked(urls: Iterable[Any], lists: Sequence[SideFile]) -> np.ndarray:
    """Tell of each URL whether its host is a listed domain, or lies below one."""
    domains = list(map(_with_parents, urls))
    owners = np.repeat(np.arange(len(domains)), list(map(len, domains)))
    hashes, blocked = _hashes(each for own in domains for each in own), np.zeros(len(domains), bool)
    for listed in map(domain_hashes, lists):
        blocked[owners[listed.take(np.searchsorted(listed, hashes), mode="clip") == hashes]] = True
    return blocked
