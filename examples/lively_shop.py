"""A shop whose jobs do a bit of everything, to try the dashboard on.

    pip install 'aiodefer[dashboard,durable]'
    python examples/lively_shop.py          # or: make dashboard

Look at the job `fulfil-order`, which has steps and children, and waits for a signal.

It plays yesterday on a manual clock, so that the charts have a past, and then goes on in real
time. Its SQLite file is in a temporary folder, which goes when you press Ctrl-C.
"""

import argparse
import asyncio
import logging
import math
import random
import socket
import tempfile
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.responses import RedirectResponse
from starlette.routing import Mount, Route

from aiodefer import Cron, Every, Limit, Retry, Scheduler, Snooze
from aiodefer.dashboard import dashboard
from aiodefer.durable import DurableScheduler, steps
from aiodefer.testing import ManualClock

HOUR = 3600
chance = random.Random(7)


class Shop:
    """The stored tasks. With a `pace` of 0 they take no time."""

    def __init__(self, jobs: DurableScheduler, pace: float) -> None:
        self.jobs = jobs

        async def work(seconds: float) -> None:
            await asyncio.sleep(seconds * pace * chance.uniform(0.5, 1.5))

        @jobs.task("send-receipt", retry=Retry(4, backoff=20))
        async def send_receipt(order: int, address: str) -> None:
            await work(1)
            if chance.random() < 0.08:
                raise TimeoutError("the mail server did not answer in 10 s")

        @jobs.task("charge-card", retry=Retry(3, backoff=5))
        async def charge_card(order: int, cents: int) -> None:
            await work(2)
            if order % 97 == 0:
                raise PermissionError(f"the bank declined {cents / 100:.2f} EUR for order {order}")

        @jobs.task("call-webhook", limit=Limit("hooks", concurrency=1, by=lambda host, _: host))
        async def call_webhook(host: str, event: dict[str, int]) -> None:
            await work(5)
            if chance.random() < 0.05:
                raise Snooze(15)

        @jobs.task("expire-order")
        async def expire_order(order: int) -> None:
            await work(0.2)

        @jobs.task("export-invoices", queue="exports")  # No worker serves that queue.
        async def export_invoices(month: str) -> None:
            await work(10)

        @jobs.task("pack-parcel", limit=Limit("packers", concurrency=2))
        async def pack_parcel(order: int, parcel: int) -> str:
            await work(min(40, parcel))
            if parcel == 2:
                raise LookupError("the shelf is empty")
            return f"LABEL-{order}-{parcel}"

        async def reserve_stock(order: int) -> dict[str, int]:
            await work(1)
            return {"order": order, "parcels": 40}

        @jobs.task("fulfil-order")
        async def fulfil_order(order: int) -> None:
            stock = await steps.run("reserve stock", reserve_stock, order)
            await steps.sleep("time to change one's mind", 600)
            await steps.receive("payment", timeout=48 * HOUR)
            parcels = [(order, parcel) for parcel in range(1, stock["parcels"] + 1)]
            await steps.gather("pack parcels", pack_parcel, parcels, return_exceptions=True)
            await steps.receive("collected")

        @jobs.scheduled(Cron("*/15 * * * *"), name="sync-stock")
        async def sync_stock() -> None:
            await work(4)

        @jobs.scheduled(Cron("0 */6 * * *"), name="sales-report")
        async def sales_report() -> None:
            raise KeyError("currency")

        @jobs.scheduled(Cron("30 3 * * *", tz="Europe/Berlin"), name="back-up")
        async def back_up() -> None:
            await work(30)

        self.send_receipt, self.charge_card = send_receipt, charge_card
        self.call_webhook, self.expire_order = call_webhook, expire_order
        self.export_invoices, self.fulfil_order = export_invoices, fulfil_order

    async def take_order(self, order: int) -> None:
        schedule, tag = self.jobs.schedule, f"shop:{chance.choice(['berlin', 'lyon', 'porto'])}"
        key, cents = f"order:{order}", chance.randrange(500, 20_000)
        await schedule(0, self.charge_card, order, cents, key=key, tag=tag)
        await schedule(
            0,
            self.send_receipt,
            order,
            f"{order}@example.com",
            key=key,
            on_conflict="queue",
            tag=tag,
        )
        if order % 2:
            await schedule(0, self.call_webhook, "hooks.example.com", {"order": order}, tag=tag)
        if order % 4 == 0:
            await schedule(20 * HOUR, self.expire_order, order, key=f"expiry:{order}", tag=tag)


async def play_the_past(url: str, hours: int) -> None:
    clock = ManualClock(datetime.now(UTC) - timedelta(hours=hours))
    jobs = DurableScheduler(url, clock=clock, lease=HOUR, poll_interval=HOUR, queues=["default"])
    shop, orders = Shop(jobs, pace=0), iter(range(1000, 10_000))
    async with jobs:
        for step in range(2 * hours):
            if step == 2 * hours - 1:
                await jobs.schedule(0, shop.export_invoices, f"{clock.now():%Y-%m}")
                for order in (900, 901):
                    await jobs.schedule(0, shop.fulfil_order, order, key=f"wholesale:{order}")
            count = round(5 - 3 * math.cos(step / 7) + chance.uniform(-1, 1))
            await asyncio.gather(*(shop.take_order(next(orders)) for _ in range(count)))
            await clock.advance(HOUR / 2)


def create_app(url: str) -> Starlette:
    scheduler, jobs = Scheduler(), DurableScheduler(url, queues=["default"])
    shop, orders = Shop(jobs, pace=1), iter(range(10_000, 10**9))

    @scheduler.scheduled(Every(6, first=0), name="take-order")
    async def take_order() -> None:
        order = next(orders)
        await shop.take_order(order)
        await scheduler.schedule(90, close_cart, order, name="close-cart", key=("cart", order))

    @scheduler.scheduled(Every(20, first=0), name="refresh-prices")
    async def refresh_prices() -> None:
        await asyncio.sleep(2)

    async def close_cart(order: int) -> None:
        pass

    @asynccontextmanager
    async def lifespan(app):
        async with jobs, scheduler:
            await jobs.pause("back-up")
            await jobs.send("wholesale:900", "payment", {"cents": 184_000})
            yield

    def is_local(request) -> bool:
        """Enough for made-up data. A real service checks who is signed in."""
        return request.url.hostname in ("127.0.0.1", "localhost")

    routes = [
        Route("/", lambda request: RedirectResponse("jobs/")),
        Mount("/jobs", dashboard(scheduler, jobs, authorize=is_local, read_only=False)),
    ]
    return Starlette(routes=routes, lifespan=lifespan)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Serve the dashboard of a made-up shop.")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--hours", type=int, default=24, help="how long a past to play first")
    options = parser.parse_args()
    logging.getLogger("aiodefer").setLevel(logging.CRITICAL)  # Its failures are all on purpose.
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(("127.0.0.1", options.port)) as listener,
        suppress(KeyboardInterrupt),
    ):
        url = f"sqlite:///{Path(folder, 'shop.db')}"
        asyncio.run(play_the_past(url, options.hours))
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/jobs/"
        print(f"Open {address}\nJobs with steps: {address}jobs?name=fulfil-order", flush=True)
        uvicorn.Server(uvicorn.Config(create_app(url), log_level="warning")).run([listener])
