"""The package's own errors."""


class AiodeferError(Exception):
    """The base of every error that aiodefer defines."""


class DelayTooLongError(AiodeferError, ValueError):
    """A duration is over ten years, which is usually a timestamp passed by mistake."""


class CronError(AiodeferError, ValueError):
    """A cron expression or its time zone cannot be used."""


class KeyConflictError(AiodeferError):
    """The key already has a pending or recurring job."""


class SchedulerFullError(AiodeferError):
    """The scheduler already holds `max_pending` pending jobs."""


class SchedulerClosedError(AiodeferError, RuntimeError):
    """The scheduler is stopping or has stopped."""


class JobCancelledError(AiodeferError):
    """The job was cancelled, by its owner or by a stop, so it has no result."""


class JobExpiredError(AiodeferError):
    """The job's time passed without a run, so it has no result."""


def missing_extra(user: str, library: str, extra: str) -> ImportError:
    """For when a library that only an extra installs cannot be imported."""
    return ImportError(
        f"{user} needs {library}, which cannot be imported; install the extra "
        f"aiodefer[{extra}], as in: pip install 'path/to/aiodefer[{extra}]'"
    )
