"""URLs as people paste them, and the passwords in them."""

import logging
import traceback
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import pytest
from pydantic import PostgresDsn

from aiodefer.durable import DurableScheduler, StoreError
from aiodefer.durable._store.url import to_store_factory

from .support import ONE_LOOP

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize(*ONE_LOOP)]


def sqlalchemy_url(drivername, **parts):
    """The members of SQLAlchemy's `URL`, which is no dependency."""
    empty = dict.fromkeys(["username", "password", "host", "port", "database"]) | {"query": {}}
    return SimpleNamespace(drivername=drivername, render_as_string=None, **empty | parts)


async def test_three_slashes_are_relative_and_four_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    relative = DurableScheduler("sqlite:///a b#%41.db")
    absolute = DurableScheduler(f"sqlite:///{tmp_path}/b.db")
    assert list(tmp_path.iterdir()) == []
    monkeypatch.chdir(tmp_path.parent)
    async with relative, absolute:
        pass
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a b#%41.db", "b.db"]


@pytest.mark.parametrize(
    "url",
    [
        "sqlite:///jobs.db\n",
        "\ufeff sqlite:///jobs.db \r\n",
        '"sqlite:///jobs.db"\n',
        "' sqlite:///jobs.db'",
        "\u201csqlite:///jobs.db\u201d",
        "SQLite:///jobs.db",
        "sqlite+aiosqlite:///./jobs.db",
        "sqlite:///~/jobs.db",
        Path("jobs.db"),
        Path("~/jobs.db"),
        sqlalchemy_url("sqlite+aiosqlite", database="jobs.db"),
    ],
)
async def test_each_spelling_names_the_same_file(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    async with DurableScheduler(url, worker=False):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["jobs.db"]


@pytest.mark.parametrize(
    "url",
    [
        " 'postgresql://me:a%40%20b@db:5433/shop?sslmode=require'\r\n",
        "POSTGRES://me:a%40%20b@db:5433/shop?sslmode=require&pgbouncer=true",
        "postgresql+asyncpg://me:a%40%20b@db:5433/shop?ssl=require",
        "postgresql+psycopg2://me:a%40%20b@db:5433/shop?pgbouncer=true&ssl=True",
        "host=db port=5433 dbname=shop\n user = me password='a@ b' sslmode=require\n",
        PostgresDsn("postgresql+asyncpg://me:a%40%20b@db:5433/shop?ssl=require"),
        sqlalchemy_url(
            "postgresql+asyncpg",
            username="me",
            password="a@ b",
            host="db",
            port=5433,
            database="shop",
            query={"ssl": "require"},
        ),
    ],
)
async def test_each_spelling_names_the_same_server(url):
    assert repr(DurableScheduler(url)).startswith("<DurableScheduler postgresql://me@db:5433/shop,")
    settings = to_store_factory(url)()._server._settings
    assert (settings["password"], settings["sslmode"]) == ("a@ b", "require")


def all_that_shows(error):
    """Its traceback, and every error chained to it, suppressed or not."""
    if error is None:
        return ""
    text = "".join(traceback.format_exception(error)) + repr(error)
    return text + all_that_shows(error.__cause__) + all_that_shows(error.__context__)


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("jobs.db", "scheme"),
        ("mysql://me:s3cret@localhost/db", "'mysql'"),
        ("sqlite://", "memory"),
        ("sqlite:///:memory:", "memory"),
        ("sqlite://me:s3cret@localhost/jobs.db", "no host"),
        ("sqlite:///jobs.db?password=s3cret", "no options"),
        ("postgresql://me:s3cret%zz@localhost/db", "percent-encode"),
        ("postgresql://me:x@s3cret@localhost/db", "percent-encode"),
        ("postgresql://me:5/s3cret@localhost/db", "percent-encode"),
        ("postgresql://me:s3cret/x?user=y@localhost/db", "percent-encode"),
        ("postgresql://me:s3cret@[::1/db", "percent-encode"),
        ("postgresql://localhost/db?password=x&s3cret", "percent-encode"),
        ("postgresql://localhost?password=s3cret@x", "percent-encode"),
        ("postgresql://u@localhost/db&password=s3cret", "percent-encode"),
        ("postgresql://localhost/db?password=x&s3cret=y", "percent-encode"),
        ("postgresql://localhost/db?passwords3cret=", "percent-encode"),
        ("postgresql://me:x/y?s3cret=z@localhost/db", "percent-encode"),
        ("host=localhost password=x s3cret=y", "percent-encode"),
        ("host=localhost;password=s3cret", "percent-encode"),
        ("postgresql://me:s3cret@localhost/db?sslmod=require", "'sslmod'; did you mean 'sslmode'"),
        ("postgresql://localhost/db?password=s3cret&sslMode=require", "'sslMode'"),
        ("postgresql://me:s3cret@localhost/db?schema=public", "no connection option 'schema'"),
        ("hots=localhost password=s3cret", "no connection option 'hots'"),
        ("DATABASE_URL=postgresql://me:s3cret@localhost/db", "scheme"),
        ("sqlite:///jobs.db\nPASSWORD=s3cret", "line break"),
        ('sqlite:///jobs.db"', "quote"),
        (Path("postgresql://me:s3cret@localhost/db"), "pass a str"),
    ],
)
async def test_a_bad_url_is_refused_without_being_repeated(url, words):
    with pytest.raises(ValueError, match=words) as caught:
        DurableScheduler(url)
    assert "s3cret" not in all_that_shows(caught.value)


@pytest.mark.parametrize(
    "form",
    [
        "postgresql://me:{}@/db?host={}",
        "postgres://me@/db?password={}&host={}",
        "postgresql://me@/db?sslpassword={}&host={}",
    ],
)
async def test_a_password_shows_nowhere(tmp_path, caplog, form):
    caplog.set_level(logging.DEBUG)
    password = "s3cret"
    jobs = DurableScheduler(form.format(quote(f"{password}@/", safe=""), tmp_path))
    with pytest.raises(StoreError, match="postgresql://me@") as caught:
        await jobs.start()
    assert password not in all_that_shows(caught.value) + repr(jobs) + caplog.text


async def test_a_worker_s_log_of_an_outage_shows_no_password(cluster, caplog, clock):
    caplog.set_level(logging.DEBUG)
    async with DurableScheduler(f"{cluster.url()}&password=s3cret", clock=clock):
        cluster.stop()
        try:
            await clock.advance(1)
        finally:
            cluster.start()
    assert "waiting for its store" in caplog.text
    assert "s3cret" not in caplog.text


@pytest.mark.parametrize(
    "form",
    [
        "postgresql://me:s3cret@/postgres?host={}",
        "postgresql://me@/postgres?password=s3cret&host={}",
        "user=me password=s3cret dbname=postgres host={}",
    ],
)
async def test_no_slip_of_the_punctuation_shows_a_password(cluster, form):
    """The server refuses the role or the database by name, and a slip may have joined it to one."""
    secret_at = form.index("s3cret")
    marks = [n for n, each in enumerate(form[: secret_at + 7]) if not each.isalnum()]
    for n, typed in product(marks, ["", *":/@?&=;, #"]):
        url = (form[:n] + typed + form[n + 1 :]).format(cluster.directory)
        if "mes3cret" in url or "me@s3cret" in url:
            continue  # A plain name, as far as anything can tell.
        try:
            jobs = DurableScheduler(url, worker=False, migrate=False)
        except ValueError as error:
            shown = all_that_shows(error)
        else:
            shown = repr(jobs)
            # Only the server of this test is ever called.
            if to_store_factory(url)()._server._settings.get("host") == str(cluster.directory):
                with pytest.raises(StoreError) as caught:
                    await jobs.jobs()
                shown += all_that_shows(caught.value)
        assert "s3cret" not in shown, url
