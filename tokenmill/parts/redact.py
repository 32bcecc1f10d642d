r"""Replace email and IP addresses with stand-ins from the names and ranges that are reserved for examples.

RE2 picks out the texts that may hold an address. Only those meet the patterns below, which look at the context.
Every repeat in them is bounded or never retried, so time is linear. They spell their letters out, since the meaning
of `\w` changes with Python's version.
"""

import re
from collections.abc import Callable, Collection, Iterator
from io import StringIO
from ipaddress import IPv6Address

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

EMAIL, IPV4, IPV6 = "email@example.com", "192.0.2.1", "2001:db8::1"

Spans = Iterator[tuple[int, int]]

# Latin, Greek and Cyrillic. Scripts that put no space before an address must not become part of it.
_LETTERS = "A-Za-zÀ-ÖØ-öø-ɏΆ-ӿḀ-ỿ"
_MAILBOX_BACKWARDS = re.compile(rf"[{_LETTERS}0-9_+-][{_LETTERS}0-9_+.%'-]*")
_DOMAIN = re.compile(
    rf"@(?:[{_LETTERS}0-9][{_LETTERS}0-9-]{{0,62}}+\.){{1,8}}"
    r"(?P<top>xn--[a-z0-9-]{2,59}|[A-Za-z]{2,24}+|[Ά-ӿ]{2,24})"
)
_COMMON_TOPS = "com|org|net|edu|gov"
_NEXT_SENTENCE = re.compile(rf"(@.+\.(?:{_COMMON_TOPS}))\.[A-Z][a-z]+")
_NO_DOMAIN = re.compile(
    r"@(?:v?[0-9]+\.[0-9x]+[.-].*"  # a package's version
    r"|(?:self|np|torch)\..*|.*\.(?-i:mT|weight|values)"  # a product of matrices
    r"|.*\.(?:png|jpe?g|gif|svg|webp|avif|bmp|tiff?|heic|ico|pdf|js|ts|css|json|html?|txt|conf|service|socket|timer|target))",
    re.IGNORECASE | re.ASCII,
)

_QUAD = re.compile(r"\.(?<=[0-9]\.)[0-9]{1,3}\.[0-9]{1,3}\.[0-9]{1,3}(?![0-9A-Za-z]|\.[0-9])")
_FIRST_OCTET = re.compile(r"(?<![0-9A-Za-z])(?<![0-9a-z]\.)[0-9]{1,3}\Z")
_BEFORE_VERSION = re.compile(
    r"(?:(?i:(?<!con)version(?:s|en|e)?(?: number| is)?|versión|versão"
    r"|\b(?:v|ver|rev|revision|release|build|firmware|sections?|chapter|clause))[ \xa0\t\n_.:=>(\"'*`-]{0,8}"
    r"|§ ?|(?<![\w./])[A-Z][a-z]\w*/"  # Chrome/120.0.0.0
    r"|\w(?<!\bip)(?<!addr)(?<!src)(?<!dst)(?<!host)[=<>~!]=)\Z",
    re.ASCII,
)
_AFTER_VERSION = re.compile(
    r"[-.+](?:alpha|beta|rc|dev|post|pre|snapshot|final|release|tar|tgz|zip|whl|jar|gem|exe|msi|dmg)(?![a-z])",
    re.IGNORECASE | re.ASCII,
)
_HEADING = re.compile(r"\.[ \xa0][^0-9]")  # 6.1.2.3. Title

_HEX = "0-9A-Fa-f"
_COLONS = re.compile(rf":[{_HEX}]{{0,4}}+:[{_HEX}:]*+(?:(?:\.[0-9]{{1,3}}){{3}})?")
_FIRST_GROUP = re.compile(rf"(?<![0-9A-Za-z_])[{_HEX}]{{1,4}}\Z")
_GLUED = re.compile(r"[0-9A-Za-z_]")
_SUBSCRIPT = re.compile(r"[\w)\]]\[(?:[^\[\]]*[,(-] ?)?\Z", re.ASCII)
_NETWORK = re.compile(rf"2[0-9][{_HEX}]{{2}}|2[Aa][0-9][{_HEX}]|[Ff][C-Fc-f](?:[0-9][{_HEX}]|[{_HEX}][0-9])")
_LONGEST_IPV6 = 45 + len(":65535")
_CONTEXT = 32


def _emails(text: str) -> Spans:
    done = 0
    for domain in _DOMAIN.finditer(text):
        at, end = domain.span()
        if shorter := _NEXT_SENTENCE.fullmatch(domain[0]):
            end = at + len(shorter[1])
        elif text[end : end + 1] in ("(", "[", "_") and not re.fullmatch(_COMMON_TOPS, domain["top"].lower()):
            continue  # a@b.transpose()
        backwards = _MAILBOX_BACKWARDS.match(text[max(done, at - 256) : at][::-1])
        mailbox = backwards[0].partition("..")[0].rstrip("_+.%'-") if backwards else ""
        if not mailbox or _NO_DOMAIN.fullmatch(text, at, end) or (mailbox == "tig" and text.startswith(":", end)):
            continue
        done = end
        yield at - len(mailbox), end


def _ipv4s(text: str) -> Spans:
    for rest in _QUAD.finditer(text):
        dot, end = rest.span()
        if not (first := _FIRST_OCTET.search(text, max(dot - 3, 0), dot)):
            continue
        start = first.start()
        octets = text[start:end].split(".")
        if max(map(int, octets)) > 255 or octets[3] == "000":  # 1.200.000.000 is a number
            continue
        if max(map(int, octets)) < 40 and _HEADING.match(text, end) and _starts_line(text, start):
            continue
        if not (_BEFORE_VERSION.search(text, max(start - _CONTEXT, 0), start) or _AFTER_VERSION.match(text, end)):
            yield start, end


def _starts_line(text: str, at: int) -> bool:
    return not text[max(at - _CONTEXT, 0) : at].rpartition("\n")[2].strip(" \t#")


def _ipv6s(text: str) -> Spans:
    for run in _COLONS.finditer(text):
        start, end = run.span()
        if first := _FIRST_GROUP.search(text, max(start - 4, 0), start):
            start = first.start()
        elif not run[0].startswith("::") or run[0].startswith(":::"):
            start += 1  # the colon ends a label, as in IPv6:2001:db8::1
        elif start and _GLUED.match(text, start - 1):
            continue
        if not len("::1") <= end - start <= _LONGEST_IPV6:
            continue
        # The last colon may start a port, or the rest of the sentence.
        for found in (text[start:end], text[start:end].rpartition(":")[0]):
            if not _GLUED.match(text, start + len(found)) and _is_ipv6(found):
                code = _SUBSCRIPT.search(text, max(start - _CONTEXT, 0), start) and found.count(":") == 2
                if not (code and found.replace(":", "").isdigit()):
                    yield start, start + len(found)
                break


def _is_ipv6(found: str) -> bool:
    """Tell whether text is a valid IPv6 address, and unlike a name in C++, a slice, a proportion or a fingerprint."""
    groups = [group for group in found.split(":") if group]
    if len(groups) > 2:
        spelled, sizes = "".join(groups), {*map(len, groups)}
        plain = (spelled.isdigit() and max(sizes) < 3) if "::" in found else sizes == {2}
        likely = not (plain or spelled.isalpha())
    else:
        likely = found == "::1" or "." in found or bool(_NETWORK.fullmatch(found.partition(":")[0]))
    try:
        return likely and IPv6Address(found) is not None
    except ValueError:
        return False


#: In the order of use: the kind, RE2's test, the search and the stand-in. An IPv6 address may end in an IPv4 one.
_ADDRESSES: tuple[tuple[str, str, Callable[[str], Spans], str], ...] = (
    ("email", r"[^\s@]@[^\s@]+\.", _emails, EMAIL),
    ("ip", rf"[{_HEX}]{{4}}::|:[{_HEX}]+::|::[{_HEX}]+:|::[0-9]|(:[{_HEX}]{{1,4}}){{6}}", _ipv6s, IPV6),
    ("ip", r"[0-9](\.[0-9]{1,3}){3}", _ipv4s, IPV4),
)


def redacted(texts: pa.LargeBinaryArray, kinds: Collection[str]) -> tuple[pa.LargeBinaryArray, np.ndarray]:
    """Return the texts with no address of these kinds ("email", "ip"), and which of them changed."""
    changed = np.zeros(len(texts), bool)
    for kind, test, search, stand_in in _ADDRESSES:
        if kind not in kinds:
            continue
        mask, new = np.zeros(len(texts), bool), []
        for index in np.flatnonzero(pc.match_substring_regex(texts, test).to_numpy(zero_copy_only=False)):
            before = texts[index].as_py().decode()
            if (after := _replaced(before, search(before), stand_in)) != before:
                mask[index] = True
                new.append(after.encode())
        if new:
            texts = pc.replace_with_mask(texts, pa.array(mask), pa.array(new, pa.large_binary()))
            changed |= mask
    return texts, changed


def _replaced(text: str, spans: Spans, stand_in: str) -> str:
    written, done = StringIO(), 0
    for start, end in spans:
        written.write(text[done:start] + stand_in)
        done = end
    return written.getvalue() + text[done:] if done else text
