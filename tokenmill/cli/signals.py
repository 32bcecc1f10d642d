"""Make Ctrl-C and SIGTERM end a command soon, whatever it is doing."""

import os
import signal
import sys
import time
from typing import Any, NoReturn

from tokenmill.concurrency import in_background

INTERRUPTED = 130
#: How long an interrupted command has to tidy up. A build may be killed at any moment without harm.
GRACE_SECONDS = 4.0


def leave() -> NoReturn:
    """At once: threads in the middle of a request, or of one huge document, would keep the process alive."""
    os.write(2, b"Stopped.\n")
    os._exit(INTERRUPTED)


def _later(seconds: float, action: Any, *arguments: object) -> None:
    def wait_and_act() -> None:
        time.sleep(seconds)
        action(*arguments)

    in_background(wait_and_act)


def handle_interrupts(with_deadline: bool) -> None:
    def interrupt(*_: object) -> None:
        if with_deadline:
            _later(GRACE_SECONDS, leave)
        raise KeyboardInterrupt

    def interrupt_again(fault: Any) -> None:
        """Python drops an interrupt that lands in a finaliser, and imports run many of those."""
        if fault.exc_type is KeyboardInterrupt:
            _later(0.01, os.kill, os.getpid(), signal.SIGINT)
        else:
            sys.__unraisablehook__(fault)

    sys.unraisablehook = interrupt_again
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)
