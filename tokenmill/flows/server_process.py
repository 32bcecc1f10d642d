"""The child process behind `LocalServer`. It ends when its standard input closes, however its parent ended."""

import gc
import os
import sys
import time

from tokenmill.concurrency import in_background
from tokenmill.storage.location import home
from tokenmill.storage.sync import try_lock


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)  # SQLite has committed every request that was answered


def main(port: int, dashboard: bool) -> None:
    in_background(_end_with_parent)

    gc.disable()  # the imports make millions of objects and no garbage
    import uvicorn
    from prefect.server.api.server import create_app

    # Without `ephemeral`, it also serves the UI and runs the scheduler.
    server = uvicorn.Server(
        uvicorn.Config(create_app(ephemeral=not dashboard), host="127.0.0.1", port=port, log_level="error")
    )
    gc.freeze()
    gc.enable()
    # Two servers that migrate one database at once would both fail.
    starting = open((home() / "server.lock").url, "w")  # noqa: SIM115
    while not try_lock(starting):
        time.sleep(0.05)

    def let_the_next_start() -> None:
        while not server.started:
            time.sleep(0.05)
        starting.close()

    in_background(let_the_next_start)
    server.run()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2] == "1")
