"""The errors that users see. Their messages never hold a credential."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

# A name with no password is a secret only in HTTP: elsewhere it is a login, or Azure's container.
_USER_INFO = re.compile(r"(?:(?<=://)[^/\s:@]*:(?!\d+/)[^\s@]*|(?:(?<=http://)|(?<=https://))[^/\s@]*)@(?:[^/\s@]*@)*")
_QUERY = re.compile(r"(https?://[^\s?'\"]*)\?[^\s'\"]*[^\s'\".,:;)]")
_SECRET_NAME = re.compile(
    r"sig|token|key|secret|auth|pass|pwd|credential|policy|session|code|hmac|jwt|ticket|access|sas", re.IGNORECASE
)
#: A value this long may be a secret under any name.
_SECRET_LENGTH = 12

#: Faults in a program. Code that reports another library's errors as the user's lets these pass.
BUGS = (AssertionError, AttributeError, IndexError, KeyError, NameError, TypeError, ZeroDivisionError)


def redact(text: str) -> str:
    """Remove the user, password and query of every URL in `text`; signed URLs keep secrets in the query."""
    return _QUERY.sub(r"\1", _USER_INFO.sub("", text))


def _may_be_secret(field: str) -> bool:
    name, equals, value = field.partition("=")
    return bool(_SECRET_NAME.search(name)) or len(value if equals else name) >= _SECRET_LENGTH


def without_credentials(text: str) -> str:
    """Strip credentials as `redact` does, but keep a query such as `?id=1` that cannot hold a secret."""

    def shown(url: re.Match[str]) -> str:
        return url[1] if any(map(_may_be_secret, re.split("[&;]", url[0].partition("?")[2]))) else url[0]

    return _QUERY.sub(shown, _USER_INFO.sub("", text))


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the nearest choice, or else lists them all."""
    known = list(choices)
    near = get_close_matches(word.lower(), known, n=1)
    return f'Did you mean "{near[0]}"?' if near else f"Choose from: {', '.join(known)}."


class TokenmillError(Exception):
    """Something that the user can fix. The message says what, where and what to do."""

    def __init__(self, message: str) -> None:
        super().__init__(without_credentials(message))

    def reworded(self, message: str) -> "TokenmillError":
        """Return an error of the same kind with another message."""
        return (TransientError if isinstance(self, TransientError) else TokenmillError)(message)


class TransientError(TokenmillError):
    """A network or server fault that outlasted its retries. The same command may work later."""


def needs_clean(what: str, package: str, other_way: str = "") -> TokenmillError:
    return TokenmillError(
        f"{what} needs {package}. Install tokenmill's clean extra: pip install '.[clean]' in its folder, "
        f"or pip install {package}.{other_way}"
    )


def raise_together(problems: list[str], where: str) -> None:
    """Report every problem in one error, so that one edit can fix them all."""
    if len(problems) == 1:
        raise TokenmillError(f"{where}: {problems[0]}")
    if problems:
        raise TokenmillError("\n- ".join([f"{where} has {len(problems)} problems:", *problems]))
