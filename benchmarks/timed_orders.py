"""examples/orders.py, with the time of each `schedule_blocking` appended to the file `$TIMINGS`."""

import os
from pathlib import Path

from examples.orders import app, jobs

from .meters import Stopwatch

__all__ = ["app"]

_schedule = jobs.schedule_blocking


def _schedule_and_time(*args, **options):
    watch = Stopwatch()
    job = _schedule(*args, **options)
    duration = watch.wall()
    with Path(os.environ["TIMINGS"]).open("a", encoding="ascii") as timings:
        print(duration, file=timings)
    return job


jobs.schedule_blocking = _schedule_and_time
