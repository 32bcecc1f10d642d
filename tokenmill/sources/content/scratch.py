"""Room on local disk for a copy of an input."""

from tempfile import TemporaryFile
from typing import IO

from tokenmill.storage.home import home


def scratch_file() -> IO[bytes]:
    """It has no name, so nothing is left when the process dies. `/tmp` is often memory, so it is not used."""
    home().make_folder()
    return TemporaryFile(dir=home().url)
