"""A bound on the real time that a walk over slots may keep the loop, or a transaction, waiting."""

from collections.abc import Iterator
from time import monotonic


def tries(seconds: float) -> Iterator[None]:
    """Yields until `seconds` are used up.

    No try uses more than a tenth, so that a pause of the process is not blamed on the trigger.
    """
    left, began = seconds, monotonic()
    while left > 0:
        yield
        now = monotonic()
        left, began = left - min(now - began, seconds / 10), now
