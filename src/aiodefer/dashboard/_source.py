"""What the two sources of jobs share: `MemorySource` for a `Scheduler`, and `StoredSource`.

They have the same methods, which `MemorySource` describes. Any of those may raise an
`AiodeferError`, whose text is fit for the page.
"""

import time
from math import inf
from typing import Literal, TypeAlias

from ._scans import Scans

Action: TypeAlias = Literal["retry", "cancel", "pause", "resume", "run"]

# Before a resume, so many of a store's soonest jobs are checked against their `max_lateness`.
MAX_CHECKED = 1000
_RECOVERY = 15  # In seconds.


class BaseSource:
    def __init__(self) -> None:
        self.scans = Scans()
        self._failed_at = -inf  # When a page last could not read it, by `time.monotonic`.

    def note_outage(self) -> None:
        self._failed_at = time.monotonic()

    @property
    def is_recovering(self) -> bool:
        """Whether an outage is so recent that healthy workers may not have reported since."""
        return time.monotonic() - self._failed_at < _RECOVERY


def states_for(action: Action, *, is_paused: bool) -> tuple[str, ...]:
    """The states in which this action would change a job that is paused, or is not."""
    if action in ("pause", "resume"):
        return ("pending", "running") if is_paused == (action == "resume") else ()
    return {"retry": ("failed",), "run": ("pending",)}.get(action, ("pending", "running", "failed"))
