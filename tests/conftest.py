import asyncio
import gc
import os
import re
import sys
import traceback
from collections import Counter
from contextlib import closing

import pytest
from hypothesis import HealthCheck, given, settings, strategies

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A loop in debug mode notes where each callback and future was made. Its checks need none of that.
asyncio.constants.DEBUG_STACK_DEPTH = 1
traceback.extract_stack.__defaults__ = (None, 1)  # Futures written in C call it with no limit.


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


# The heap meets every loop. A wheel is pure, and a store works in a thread, so neither can tell
# one loop from another: a test needs each of them and each loop, but not each pair.
LOOPS_FOR = {
    "wheel": {"uvloop"},
    "hierarchical": {"trio"},
    "postgres": {"asyncio"},
    "sqlite": BACKENDS.keys() - {"asyncio"},
}


# `--quick` runs these alone, on one loop, in memory and on SQLite.
QUICK = re.compile(
    r"tests/(scheduler|conformance|test_capture|test_layers|durable/test_(jobs|keys|leases|lifecycle"
    r"|lifespan|results|series|task_sets|steps|gather)\.py)"
)
# These start processes, or try thousands of cases.
NOT_QUICK = re.compile(r"/test_(agreement|edges|model|model_of_limits|processes|signals)\.py")


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="only the main rules, for work in progress"
    )


def pytest_collection_modifyitems(config, items):
    is_wanted = is_quick if config.getoption("--quick") else lambda item: not is_a_repeat(item)
    items[:] = filter(is_wanted, items)


def is_quick(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return (
        QUICK.match(item.nodeid) is not None
        and NOT_QUICK.search(item.nodeid) is None
        and params.get("anyio_backend", "asyncio") == "asyncio"
        and params.get("build", params.get("db", params.get("timers"))) in (None, "heap", "sqlite")
        and not {"postgres", "cluster"} & set(item.fixturenames)
        and "postgres" not in item.name
    )


def pytest_terminal_summary(terminalreporter):
    """Say what was skipped and why. A reason that can be cured says how."""
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", ()))
    if reasons:
        terminalreporter.section("skipped")
    for reason, count in reasons.most_common():
        terminalreporter.line(f"{count:5} {reason.removeprefix('Skipped: ')}")


def pytest_collection_finish():
    # On its first use Hypothesis asks the collector about its own objects, so that comes first.
    given(strategies.none())(lambda _: None)()
    # Many tests collect garbage. Walking every module and test each time would take minutes.
    gc.collect()
    gc.freeze()


def is_a_repeat(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    if any(mark.args[0] == "anyio_backend" for mark in item.iter_markers("parametrize")):
        return False  # It has chosen its loops.
    kind, loop = params.get("build", params.get("db")), params.get("anyio_backend")
    if item.get_closest_marker("rules_only"):
        # On a manual clock a store meets uvloop just as it meets asyncio, whose host they share.
        if (kind, loop) == ("sqlite", "uvloop"):
            return True
        kind = kind or params.get("timers")
    return loop is not None and kind in list(LOOPS_FOR) and loop not in LOOPS_FOR[kind]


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
            "PostgreSQL is not installed: apt install postgresql, or set AIODEFER_TEST_POSTGRES"
        )
    with Cluster() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def postgres_url(request):
    return os.environ.get("AIODEFER_TEST_POSTGRES") or request.getfixturevalue("cluster").url()


@pytest.fixture(scope="session")
def postgres_stock(postgres_url):
    from .durable.databases import PostgresStock

    with closing(PostgresStock(postgres_url)) as stock:
        yield stock


@pytest.fixture(scope="session")
def empty_sqlite_store(tmp_path_factory):
    """The bytes of its file."""
    from .durable.databases import Sqlite

    database = Sqlite(tmp_path_factory.mktemp("empty") / "jobs.db")
    database.create_store()
    return database.path.read_bytes()
