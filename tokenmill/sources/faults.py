"""Say whose fault it is when a file cannot be read: the file's, the network's or this machine's."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from tokenmill.concurrency import Stopped
from tokenmill.errors import TokenmillError, TransientError
from tokenmill.sources.files import OpenMember
from tokenmill.sources.origins.stored import check_unchanged
from tokenmill.sources.rows import ColumnError, NoTextColumn, Reading, undecodable
from tokenmill.sources.units import InputFile
from tokenmill.storage.home import home
from tokenmill.storage.retry import causes, describe, http_status, is_transient

# Arrow passes some of them on as text alone.
_NO_MEMORY = re.compile(r"\b(m|re)alloc of size \d+ failed|std::bad_alloc|Allocation error|can't start new thread")


class FileColumnError(ColumnError):
    """One that names its file already, so that the archive round it adds nothing."""

    def __init__(self, message: str, lacks_text: bool = False) -> None:
        super().__init__(message)
        self.lacks_text = lacks_text


def _shortage(error: BaseException) -> str | None:
    for cause in causes(error):
        number = getattr(cause, "errno", None)
        if number in (errno.EMFILE, errno.ENFILE):
            return "too many files are open. Raise the limit with `ulimit -n`, or use fewer --workers"
        if number == errno.ENOMEM or isinstance(cause, MemoryError) or _NO_MEMORY.search(str(cause)):
            return "there is not enough memory. Give the build more, or use fewer --workers"
        if number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return f"there is no room for its copy in {home()}. Free some space, or set TOKENMILL_HOME"
    return None


@contextmanager
def blamed_on(file: InputFile, reading: Reading) -> Iterator[None]:
    try:
        yield
    except FileColumnError:
        raise
    except ColumnError as error:
        hint = " To read each file whole, as one document, set format: text." if file.format == "json" else ""
        hint = "" if reading.is_chat else hint
        raise FileColumnError(f"{file.name} {error}{hint}", isinstance(error, NoTextColumn)) from None
    except (TokenmillError, Stopped):
        raise
    except OverflowError as error:
        raise TokenmillError(f"{file.name}: {error}.") from None
    except UnicodeError:
        raise TokenmillError(f"{file.name}: {undecodable(reading.encoding)}.") from None
    except Exception as error:
        if shortage := _shortage(error):
            raise TokenmillError(f"cannot read {file.name}: {shortage}.") from None
        if is_transient(error):
            raise TransientError(f"reading {file.name}: {describe(error)}. Run the build again.") from None
        if http_status(error) in (401, 403) or isinstance(error, PermissionError):
            raise TokenmillError(
                f"{file.name}: access denied ({describe(error)}). Check the file's permissions, and the "
                "credentials in the environment (HF_TOKEN, AWS_ACCESS_KEY_ID)."
            ) from None
        if not http_status(error) and not isinstance(error, OSError | EOFError | ValueError | pa.ArrowException):
            raise
        check_unchanged(file.archive if isinstance(file, OpenMember) else file)
        raise TokenmillError(
            f"{file.name} is truncated, damaged or not {file.format}: {describe(error)}. "
            "Get the file again, leave it out, or set format."
        ) from None
