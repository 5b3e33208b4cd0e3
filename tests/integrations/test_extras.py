"""Each integration, in an interpreter where its library cannot be imported."""

import subprocess
import sys

import pytest

STARLETTE_ALONE = """
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.testclient import TestClient

from aiodefer.integrations.fastapi import get_scheduler, lifespan

async def double(request):
    job = await get_scheduler(request).schedule(0, lambda: 2 * 21)
    return JSONResponse(await job.result())

with TestClient(Starlette(routes=[Route("/", double)], lifespan=lifespan())) as client:
    print(client.get("/").json())

from aiodefer.integrations.fastapi import SchedulerDep
"""


def run_without(libraries, program):
    hide = f"import sys; sys.modules.update(dict.fromkeys({libraries!r}))\n"
    command = [sys.executable, "-W", "error", "-c", hide + program]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("extra", "libraries"),
    [
        ("fastapi", ["fastapi", "starlette"]),
        ("aiohttp", ["aiohttp"]),
        ("opentelemetry", ["opentelemetry"]),
        ("prometheus", ["prometheus_client"]),
    ],
)
def test_the_error_names_the_extra(extra, libraries):
    result = run_without(libraries, f"import aiodefer.integrations.{extra}")
    error = result.stderr.splitlines()[-1]
    assert error.startswith(f"ImportError: aiodefer.integrations.{extra} needs")
    assert f"aiodefer[{extra}]" in error


def test_starlette_alone_lacks_only_the_dependency():
    result = run_without(["fastapi"], STARLETTE_ALONE)
    assert result.stdout == "42\n", result.stderr
    assert result.stderr.splitlines()[-1].startswith("ImportError: SchedulerDep needs FastAPI")
