"""examples/orders.py, under `uvicorn --workers 4`, across a restart and through a pooler."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress

import anyio
import httpx
import pytest

from .databases import Sqlite
from .support import ONE_LOOP, PATIENCE, ROOT, eventually

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize(*ONE_LOOP)]


@asynccontextmanager
async def shop(directory, log, **settings):
    with tempfile.TemporaryDirectory(dir="/tmp") as short, log.open("a") as output:
        socket = f"{short}/http"
        command = f"-m uvicorn examples.orders:app --workers 4 --uds {socket}".split()
        # uvicorn waits all this long for a process that is killed in the middle of a check.
        command += ["--timeout-worker-healthcheck", str(PATIENCE // 3)]
        server = subprocess.Popen(
            [sys.executable, *command, "--app-dir", ROOT],
            cwd=directory,
            env=os.environ | {"REPORT_CRON": "* * * * * *", "PYTHONUNBUFFERED": ""} | settings,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            earlier = log.read_text().count("startup complete")
            await eventually(lambda: log.read_text().count("startup complete") >= earlier + 4)
            await eventually(lambda: "Report for" in log.read_text())
            transport = httpx.AsyncHTTPTransport(uds=socket, retries=5)
            async with httpx.AsyncClient(
                transport=transport, base_url="http://shop", timeout=PATIENCE
            ) as client:
                yield client
            server.terminate()
            await anyio.to_thread.run_sync(server.wait, PATIENCE)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


async def test_orders_expire_once_and_reports_run_once(tmp_path):
    log, sqlite = tmp_path / "log", Sqlite(tmp_path / "shop.db")
    async with shop(tmp_path, log) as client:
        paid, *unpaid = [(await client.post("/orders")).json()["id"] for _ in range(9)]
        assert (await client.post(f"/orders/{paid}/pay")).status_code == 200

    # The restart takes a quarter of an hour.
    sqlite.execute(
        "UPDATE aiodefer_jobs SET due_at = due_at - 900000000, visible_at = visible_at - 900000000"
        " WHERE name = 'expire-order'"
    )
    async with shop(tmp_path, log) as client:
        await eventually(lambda: sqlite.count() == 1)
        states = (await client.get("/orders")).json()
        assert (await client.post(f"/orders/{unpaid[0]}/pay")).status_code == 409

    assert states == {paid: "paid"} | dict.fromkeys(unpaid, "expired")
    assert sorted(re.findall(r"Order (\S+) has expired", log.read_text())) == sorted(unpaid)
    slots = re.findall(r"Report for (\S+):", log.read_text())
    assert len(slots) == len(set(slots)) > 0
    assert "Traceback" not in log.read_text()


@contextmanager
def busy_cores():
    # Each ends by itself if this process is killed.
    spin = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: pass"
    with ExitStack() as stack:
        for _ in range(2):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", spin])).kill)
        yield


async def test_no_order_is_lost_through_pgbouncer_under_load_and_kills(pooled, tmp_path):
    log, placed = tmp_path / "log", []

    async def place_orders(client):
        for _ in range(15):
            # Only a request that a killed process held goes unanswered.
            with suppress(httpx.TransportError):
                response = await client.post("/orders", headers={"Connection": "close"})
                placed.append(response.raise_for_status().json()["id"])

    def have_expired():
        # A killed process's leases would take half a minute to lapse; end any that is 3 s old.
        pooled.execute(
            "UPDATE aiodefer_jobs SET visible_at = 0 WHERE id IN (SELECT id FROM aiodefer_jobs"
            " WHERE state = 'running' AND visible_at < extract(epoch FROM now()) * 1e6 + 27e6"
            " FOR UPDATE SKIP LOCKED)"
        )
        return not pooled.execute(
            "SELECT id FROM aiodefer_jobs WHERE name = 'expire-order'"
            " UNION SELECT id FROM aiodefer_outbox"
        )

    url = pooled.url.replace("postgresql:", "postgresql+psycopg:")
    async with shop(tmp_path, log, DATABASE_URL=url, SECONDS_TO_PAY="0.05") as client:
        victims = re.findall(r"Started server process \[(\d+)", log.read_text())[:2]
        with busy_cores():
            async with anyio.create_task_group() as group:
                for _ in range(8):
                    group.start_soon(place_orders, client)
                for count, victim in zip((20, 50), victims, strict=True):
                    await eventually(lambda: len(placed) >= count)  # noqa: B023
                    os.kill(int(victim), signal.SIGKILL)
        await eventually(have_expired)
        await eventually(lambda: log.read_text().count("startup complete") == 6)
        states = (await client.get("/orders")).json()

    assert len(placed) >= 120 - 2 * 8
    # Even an order whose process was killed before it could answer.
    assert states.keys() >= set(placed)
    assert set(states.values()) == {"expired"}
    assert not re.search("Traceback|StoreError|waiting for its store", log.read_text())
