import pytest

from aiodefer import Scheduler
from aiodefer.durable import DurableScheduler

from ..durable.conftest import clock, postgres, sqlite  # noqa: F401
from .support import Site


@pytest.fixture
def anyio_backend(request):
    """The pages hardly meet the loop, so a test runs on one. Some ask for the others."""
    return getattr(request, "param", "asyncio")


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def kind(request):
    return request.param


@pytest.fixture
async def site(request, kind, clock):  # noqa: F811
    """A started scheduler of each kind, and its dashboard with changes allowed."""
    options = {"clock": clock, "on_error": lambda job, error: None}
    if kind == "memory":
        scheduler = Scheduler(**options)
    else:
        request.applymarker(pytest.mark.existing_store)
        url = request.getfixturevalue(kind).url
        scheduler = DurableScheduler(url, lease=3600, poll_interval=600, **options)
    site = Site(scheduler, clock)
    async with scheduler, site.client:
        yield site
        await scheduler.stop("cancel")
