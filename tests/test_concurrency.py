"""What happens to reading ahead when the program ends."""

import subprocess
import sys

import pytest

PROGRAM = """
import atexit, threading, time
atexit.register(lambda: {at_exit})
from tokenmill.concurrency import read_ahead

begun = threading.Event()

def items():
    yield 0
    begun.set()
    time.sleep({seconds})
    print("made")
    yield from range(1, 9)

ahead = read_ahead(items(), 2)
next(ahead)
begun.wait()
{last}
"""


def printed(seconds=0.2, last="", at_exit=None):
    program = PROGRAM.format(seconds=seconds, last=last, at_exit=at_exit)
    return subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60).split()


@pytest.mark.parametrize("last", ["", "ahead.close()"])
def test_the_item_under_way_is_finished_before_python_shuts_down(last):
    assert printed(last=last) == ["made"]


def test_a_read_that_hangs_does_not_keep_the_process():
    assert printed(seconds=3600) == []


def test_a_later_exit_handler_still_gets_every_item():
    assert printed(at_exit="print(*ahead)") == ["made", *"12345678"]
