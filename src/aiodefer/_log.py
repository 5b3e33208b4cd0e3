"""The package's logger, and how a record names the job that it is about."""

import logging
import sys
from collections.abc import Hashable
from contextlib import suppress
from typing import Any, NamedTuple

from ._checks import show


class _GuardedLogger(logging.LoggerAdapter[logging.Logger]):
    """Keeps a handler that fails on a job's error from cutting the job's bookkeeping short.

    A record that has a `Subject` among its arguments gets that subject's `extra`.
    """

    def log(self, level: int, msg: object, *args: object, **options: Any) -> None:
        if subject := next((each for each in args if type(each) is Subject), None):
            options["extra"] = subject.extra
        handled = sys.exception()
        try:
            self.logger.log(level, msg, *args, stacklevel=2, **options)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as trouble:
            if (error := options.pop("exc_info", None)) is True:
                error = handled
            text = f"{msg} (error: %s; logging it in full raised %s)"
            with suppress(Exception):  # The log itself is broken, so there is nobody to tell.
                self.logger.log(level, text, *args, show(error), show(trouble), **options)


logger = _GuardedLogger(logging.getLogger("aiodefer"))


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
