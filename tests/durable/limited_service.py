"""An application whose tasks share limits, for worker processes. See `service.py`."""

import os
from types import SimpleNamespace

import anyio

from aiodefer import Limit
from aiodefer.durable import DurableScheduler

from .service import is_open, write

CONCURRENCY, RATE, PER = 2, 5, 0.2


def declare_tasks(jobs):
    @jobs.task("fetch", limit=Limit("host", concurrency=CONCURRENCY, by=lambda host, gate: host))
    async def fetch(host: str, gate: str):
        write("start", host)
        await anyio.sleep(0.005)
        while not is_open(gate):
            await anyio.sleep(0.01)
        write("end", host)

    @jobs.task("send", limit=Limit("mail", rate=RATE, per=PER))
    async def send():
        pass

    return SimpleNamespace(fetch=fetch, send=send)


if "DIRECTORY" in os.environ:
    lease = float(os.environ.get("LEASE", 60))
    jobs = DurableScheduler(os.environ["URL"], lease=lease, poll_interval=0.05, max_concurrency=12)
    declare_tasks(jobs)
