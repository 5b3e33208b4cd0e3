"""A re-entrant lock that no Ctrl-C can leave held."""

import sys
from _thread import RLock


class _UninterruptedLock(RLock):  # type: ignore[misc]
    """Python 3.14 runs signal handlers after a built-in `__enter__`, before the block is set up.

    That is CPython's gh-148874. None runs after an attribute is read, or a Python function returns.
    """

    _acquired = property(RLock.acquire)

    def __enter__(self) -> object:  # type: ignore[override]
        return self._acquired


def new_lock() -> RLock:
    return _UninterruptedLock() if sys.version_info[:2] == (3, 14) else RLock()
