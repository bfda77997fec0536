"""What the tests of errors share. Their limits on time only tell an error from a hang."""

import re

import pytest

layouts = pytest.mark.parametrize("layout", ["aaa", "aab"])


pairs = pytest.mark.parametrize("layout", ["aa", "ab"])


SITE = r"test_(mismatches|deadlocks|lost_ranks|waiting)\.py:\d+ in "


def assert_says(report, *patterns):
    for pattern in patterns:
        assert re.search(pattern, report), f"{pattern!r} is not in:\n{report}"
