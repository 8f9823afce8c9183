"""Trying a request again, for as long as the failure may be a passing one."""

import time
from collections.abc import Iterator

_WAITS = (0, 1, 2, 4, 8, 15)  # seconds


def attempts() -> Iterator[bool]:
    """Waits between them. True for the last."""
    for wait in _WAITS:
        yield False
        time.sleep(wait)
    yield True
