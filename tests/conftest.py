import asyncio
import sys

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def eager_loop():
    loop = asyncio.new_event_loop()
    loop.set_task_factory(asyncio.eager_task_factory)
    return loop


BACKENDS = {
    "asyncio": ("asyncio", {"debug": True}),
    "uvloop": ("asyncio", {"use_uvloop": True}),
    "trio": ("trio", {}),
}
if sys.version_info >= (3, 12):
    BACKENDS["eager"] = ("asyncio", {"loop_factory": eager_loop})


@pytest.fixture(params=BACKENDS)
def anyio_backend(request):
    return BACKENDS[request.param]


@pytest.fixture(scope="session")
def cluster():
    """A PostgreSQL server of this process's own, which a test may stop and start."""
    from .durable.cluster import Cluster, find_binaries  # The core's tests need no driver.
    from .durable.conftest import skip_for_want_of

    if find_binaries() is None:
        skip_for_want_of(
            "PostgreSQL's initdb is not installed; install it, or set AIODEFER_TEST_POSTGRES"
        )
    with Cluster() as cluster:
        yield cluster
