"""Wakes between the schedulers of a test, which share a virtual clock.

Such a clock leaps as soon as every worker is idle, so neither a poll nor a NOTIFY would be in time.
"""

from collections.abc import Callable

from aiodefer._clock import Clock
from aiodefer._policy.timescales import Micros

_peers: dict[Callable[[Micros], None], Clock] = {}


def join_peers(clock: Clock, on_wake: Callable[[Micros], None]) -> Callable[[], object]:
    """Pass this clock's wakes to `on_wake`, from any thread. Returns a function to stop that."""
    _peers[on_wake] = clock
    return lambda: _peers.pop(on_wake)


def tell_peers(clock: Clock | None, visible_at: Micros) -> None:
    """Tell the workers on this clock when a job becomes claimable, whatever their store."""
    for on_wake, its_clock in _peers.copy().items():
        if its_clock is clock:
            on_wake(visible_at)
