import os
import uuid
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psycopg
import pytest

from aiodefer.__main__ import main
from aiodefer.durable import DurableScheduler
from aiodefer.testing import ManualClock

from . import released
from .bouncer import Bouncer, find_pgbouncer
from .databases import IN_MEMORY, Postgres, Sqlite
from .functions import FunctionSpy
from .relay import Relay
from .support import START, Workers


def skip_for_want_of(reason):
    (pytest.fail if os.environ.get("AIODEFER_TEST_NO_SKIP") == "1" else pytest.skip)(reason)


def wants_existing_store(request):
    """A test can decline its module's marker, with `existing_store(False)`."""
    marker = request.node.get_closest_marker("existing_store")
    return marker is not None and marker.args != (False,)


@pytest.fixture
def postgres(request):
    if wants_existing_store(request):
        with request.getfixturevalue("postgres_stock").lend() as database:
            yield database
    else:
        database = Postgres(request.getfixturevalue("postgres_url"), f"test_{uuid.uuid4().hex}")
        yield database
        database.drop()


@pytest.fixture
def pooled(request, cluster):
    """A database of its own, behind a PgBouncer of its own. A parameter changes its settings."""
    if find_pgbouncer() is None:
        skip_for_want_of("PgBouncer is not installed: apt install pgbouncer")
    name = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(cluster.url(), autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
        with Bouncer(cluster, **getattr(request, "param", {})) as bouncer:
            yield Postgres(bouncer.url(name))
        connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def relayed(cluster):
    """A schema of its own. `relay.url` reaches its database, and needs `schema=` beside it."""
    database = Postgres(cluster.url(), f"test_{uuid.uuid4().hex}")
    with Relay(cluster.url()) as database.relay:
        yield database
    database.drop()


@pytest.fixture
def functions(monkeypatch):
    return FunctionSpy(monkeypatch)


@pytest.fixture
def sqlite(request):
    if wants_existing_store(request):
        with TemporaryDirectory(dir=IN_MEMORY, ignore_cleanup_errors=True) as directory:
            database = Sqlite(Path(directory, "jobs.db"))
            database.path.write_bytes(request.getfixturevalue("empty_sqlite_store"))
            yield database
    else:
        yield Sqlite(request.getfixturevalue("tmp_path") / "jobs.db")


@pytest.fixture(params=["sqlite", "postgres"])
def db(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def clock():
    return ManualClock(START)


@pytest.fixture
def errors():
    """What `on_error` was called with."""
    return []


@pytest.fixture
def deploy(db, clock, errors):
    """Builds schedulers that share a store and a clock, as the processes of one service do."""

    def deploy(**options):
        defaults = {"clock": clock, "on_error": lambda job, error: errors.append((job, error))}
        return DurableScheduler(db.url, **defaults | options)

    return deploy


@pytest.fixture
def jobs(deploy):
    return deploy()


@pytest.fixture
def run(capsys):
    """Runs the `aiodefer` command, and returns its status, output and complaints."""

    def run(*arguments):
        try:
            status = main([str(each) for each in arguments])
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def workers(tmp_path):
    with Workers(tmp_path) as workers:
        yield workers


@pytest.fixture(scope="session")
def source_of(tmp_path_factory):
    """Gives an earlier release's source, for PYTHONPATH."""
    # Parallel workers share each release, so that it is compiled once.
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own

    def source_of(release):
        place = shared / f"release-{release}-src"
        if place.exists():
            return place
        source = released.extract(tmp_path_factory.mktemp("release"), release)
        if source is None:
            pytest.skip(f"commit {released.COMMITS[release]} is not at hand: git fetch --unshallow")
        with suppress(FileExistsError):  # Another worker was quicker.
            place.symlink_to(source)
        return place

    return source_of
