"""The package's logger, and how a record names the job that it is about."""

import logging
from collections.abc import Hashable
from typing import NamedTuple

from ._checks import show

logger = logging.getLogger("aiodefer")


class Subject(NamedTuple):
    """A job, or one attempt at it. Its text is for a message, and its `extra` for a formatter."""

    name: str
    key: Hashable | None
    id: int
    attempt: int | None = None

    @property
    def extra(self) -> dict[str, object]:
        return {f"job_{field}": value for field, value in self._asdict().items()}

    def __str__(self) -> str:
        key = "" if self.key is None else f"key {show(self.key)}, "
        attempt = "" if self.attempt is None else f", attempt {self.attempt}"
        return f"job {self.name!r} ({key}id {self.id}{attempt})"
