"""A dict never gives back its table by itself."""

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")

# Up to this many items, a copy would cost more than it frees.
_SMALL = 64


class Compaction:
    """Knows how large one dict has been."""

    def __init__(self) -> None:
        self._peak = 0

    def remove(self, items: dict[K, V], key: K) -> dict[K, V]:
        """`items` without `key`: the same dict, or a copy once it is mostly empty."""
        if len(items) > self._peak:
            self._peak = len(items)
        del items[key]
        if self._peak <= _SMALL or 8 * len(items) >= self._peak:
            return items
        self._peak = 0
        return dict(items)
