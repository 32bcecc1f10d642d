import subprocess
import sys
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.format.text import count, one_line, percent, printable, size


@pytest.mark.parametrize(
    ("number", "shown"),
    [
        (0, "0"),
        (999, "999"),
        (1000, "1k"),
        (999_499, "999k"),
        (999_500, "1M"),
        (710_000_123, "710M"),
        (1_500_000_000, "1.5B"),
        (2 * 10**15, "2,000T"),
    ],
)
def test_counts_have_three_digits(number, shown):
    assert count(number) == shown


def test_sizes():
    assert [size(n) for n in (0, 1420, 1_420_000_000)] == ["0 B", "1.42 kB", "1.42 GB"]


def test_a_share_is_never_rounded_to_all_or_nothing():
    parts = (0, 1, 5000, 300_000, 999_999, 1_000_000)
    assert [percent(part, 1_000_000) for part in parts] == ["0%", "<0.01%", "0.5%", "30%", ">99.9%", "100%"]


def test_controls_are_spelled_out_and_other_text_is_kept():
    assert printable("é水\t\n\x1b[2J\x9b\r\u202e\ud800") == "é水\t\n\\x1b[2J\\x9b\\r\\u202e\\ud800"
    assert one_line("a\nb") == "a\\nb"


@given(st.text(st.characters(max_codepoint=0x200) | st.characters(categories=["Cs"])))
def test_no_control_character_survives(text):
    assert not {"Cc", "Cs"} & set(map(unicodedata.category, one_line(text)))


def test_the_commands_import_nothing_heavy():
    code = "import sys, tokenmill.cli.main; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "tokenmill.cli.look" in modules.split()
    assert not {"numpy", "pyarrow", "jinja2", "prefect"} & set(modules.split())
