"""Gather a recipe's problems, so that one edit can fix them all."""

from collections.abc import Callable
from typing import TypeVar

from tokenmill.concurrency import SUBJECT, Stopped, setting
from tokenmill.errors import TokenmillError, TransientError
from tokenmill.storage.retry import describe

T = TypeVar("T")


def attempt(label: str, action: Callable[[], T], problems: list[str]) -> T | None:
    """Note a fault as one of the recipe's problems. A passing fault is no mistake, and is raised."""
    try:
        with setting(SUBJECT, label):
            return action()
    except TransientError as error:
        raise TransientError(f"{label}: {error}") from None
    except Stopped:
        raise
    except TokenmillError as error:
        problems.append(f"{label}: {error}")
    except Exception as error:  # storage and Hub clients raise many kinds
        where = f" ({error.filename})" if isinstance(error, OSError) and error.filename else ""
        problems.append(f"{label}: {describe(error)}{where}. Check the name, and the credentials in the environment.")
    return None
