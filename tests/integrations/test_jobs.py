"""`get_jobs` and `JobsDep`."""

from typing import Annotated

import pytest
from aiohttp import web
from fastapi import Depends, FastAPI, WebSocket
from fastapi.testclient import TestClient

from aiodefer import Scheduler
from aiodefer.durable import DurableScheduler
from aiodefer.integrations import aiohttp
from aiodefer.integrations.fastapi import JobsDep, get_jobs, lifespan


@pytest.fixture
def stores(tmp_path):
    return [DurableScheduler(f"sqlite:///{tmp_path}/{n}.db", worker=False) for n in range(2)]


def build(*schedulers):
    app, inner = FastAPI(lifespan=lifespan(*schedulers)), FastAPI()
    app.mount("/inner", inner)

    @app.get("/")
    @inner.get("/")
    def both(jobs: JobsDep, plain: Annotated[DurableScheduler, Depends(get_jobs)]):
        return [id(jobs), id(plain)]

    @app.websocket("/")
    async def socket(websocket: WebSocket, jobs: JobsDep):
        await websocket.accept()
        await websocket.send_json(id(jobs))
        await websocket.close()

    return app


def test_fastapi_handlers_get_the_first_store_or_its_override(stores):
    app, (first, second) = build(Scheduler(), *stores), stores
    with TestClient(app) as client:
        assert get_jobs(app) is first
        assert client.get("/").json() == client.get("/inner/").json() == [id(first)] * 2
        with client.websocket_connect("/") as socket:
            assert socket.receive_json() == id(first)
        assert "parameters" not in client.get("/openapi.json").json()["paths"]["/"]["get"]
    with pytest.raises(RuntimeError, match="lifespan never ran"):
        get_jobs(app)
    app.dependency_overrides[get_jobs] = lambda: second
    assert TestClient(app).get("/").json() == [id(second)] * 2


def test_an_application_with_no_store_is_told_how_to_get_one():
    with TestClient(build()) as client, pytest.raises(RuntimeError, match=r"lifespan\(jobs\)"):
        client.get("/")
    aiohttp.setup(app := web.Application())
    with pytest.raises(RuntimeError, match=r"setup\(app, jobs\)"):
        aiohttp.get_jobs(app)


def test_aiohttp_gets_the_first_store(stores):
    aiohttp.setup(app := web.Application(), Scheduler(), *stores)
    assert aiohttp.get_jobs(app) is stores[0]
    with pytest.raises(TypeError, match="get_jobs needs a request"):
        aiohttp.get_jobs(None)
