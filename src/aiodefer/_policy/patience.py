"""A bound on the real time that a walk over slots may keep the loop, or a transaction, waiting."""

from collections.abc import Iterator
from time import monotonic


def tries(seconds: float, *, at_least: int) -> Iterator[None]:
    """Yields until `seconds` have passed. `at_least` keeps one pause from using them all up."""
    deadline = monotonic() + seconds
    for _ in range(at_least):
        yield
    while monotonic() < deadline:
        yield
