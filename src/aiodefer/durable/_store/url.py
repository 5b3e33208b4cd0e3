"""Which store a URL names. No message repeats the URL, because it may hold a password."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, TypeAlias
from urllib.parse import quote, unquote, urlencode

from aiodefer._checks import check_flag, show
from aiodefer._errors import missing_extra

from .base import Store
from .sqlite.store import SqliteStore

_FORMS = (
    "write sqlite:///relative/path.db, sqlite:////absolute/path.db "
    "or postgresql://user:password@host/database"
)

# What comes along from an environment file, a secret's file or a chat.
_PADDING = re.compile(r"\A[\s\ufeff\u200b]+|[\s\ufeff\u200b]+\Z")
_QUOTES = ('""', "''", "``", "\u201c\u201d", "\u2018\u2019")
# SQLAlchemy adds the name of a driver, which plays no part here.
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9.-]*)(?:\+[\w+]+)?://")


class PydanticUrl(Protocol):
    def unicode_string(self) -> str: ...


class SqlalchemyUrl(Protocol):
    def render_as_string(self, hide_password: bool = ...) -> str: ...


StoreUrl: TypeAlias = str | os.PathLike[str] | PydanticUrl | SqlalchemyUrl
StoreFactory: TypeAlias = Callable[[], Store]


def to_store_factory(url: object, *, schema: object = None, migrate: object = True) -> StoreFactory:
    """Check the arguments, touching no file or network."""
    migrate = check_flag(migrate, "migrate")
    schema = None if schema is None else _check_schema(schema)
    text = _unwrap(_to_text(url))
    if re.match(r"\w+\s*=", text) and not re.match(r"\w+\s*=\W*[\w+]+://", text):
        # libpq's `key=value`, and not a line of an environment file.
        return _postgres(text, schema, migrate)
    match = _SCHEME.match(text)
    if match is None:
        raise ValueError(f"the store's URL must begin with a scheme; {_FORMS}")
    if re.search("[\r\n]", text):
        raise ValueError(f"the store's URL has a line break inside it; {_FORMS}, on one line")
    scheme, rest = match[1].lower(), text[match.end() :]
    if scheme == "sqlite":
        if schema is not None:
            raise ValueError(
                f"schema={schema!r} names a PostgreSQL schema, and SQLite has none; leave it out, "
                "and give each store a file of its own"
            )
        return _sqlite(rest, migrate)
    if scheme in ("postgresql", "postgres"):
        return _postgres(f"postgresql://{rest}", schema, migrate)
    raise ValueError(f"there is no store for the URL scheme {scheme!r}; {_FORMS}")


def to_test_store(url: object, schema: str | None) -> StoreFactory:
    """A store that stands in for a scheduler's own. It is created whatever `migrate` was."""
    new_store = to_store_factory(url)
    return (
        new_store if isinstance(new_store(), SqliteStore) else to_store_factory(url, schema=schema)
    )


def _check_schema(schema: object) -> str:
    if not isinstance(schema, str):
        raise TypeError(f"schema must be a str, not a {type(schema).__name__}; pass its name")
    if not re.fullmatch(r"(?!pg_|information_schema$)[A-Za-z_][A-Za-z0-9_]{0,62}", schema):
        shown = "a URL" if re.search("://|password", schema) else show(schema)
        raise ValueError(
            f"{shown} cannot name a store's schema; use up to 63 ASCII letters, digits and "
            "underscores, with no digit first, and none of PostgreSQL's own names (pg_...)"
        )
    return schema


def _to_text(url: object) -> str:
    if isinstance(url, str):
        return url
    if isinstance(url, os.PathLike):
        path = os.fsdecode(url)
        if re.match(r"[\w+]{2,}:[/\\]", _unwrap(path)):
            raise ValueError("a Path names a SQLite file, but this one holds a URL; pass a str")
        return f"sqlite:///{path}"
    if hasattr(url, "render_as_string"):
        return _from_sqlalchemy(url)
    if hasattr(url, "unicode_string"):
        return unquote(str(url)) if str(url).startswith("sqlite") else str(url)
    raise TypeError(
        "the store's URL must be a str, a Path, or a URL of pydantic or SQLAlchemy, not a "
        f"{type(url).__name__}; {_FORMS}"
    )


def _from_sqlalchemy(url: Any) -> str:
    """Build a URL from the parts of SQLAlchemy's, whose text hides or mis-escapes the password."""
    options, path = dict(url.query), url.database or ""
    if not url.drivername.startswith("sqlite"):
        parts = {"user": url.username, "password": url.password, "host": url.host, "port": url.port}
        options = {name: str(value) for name, value in parts.items() if value} | options
        path = quote(path, safe="")
    # SQLAlchemy lists several servers as host=a:1&host=b:2, and libpq as host=a,b&port=1,2.
    if isinstance(hosts := options.get("host"), tuple):
        names, _, ports = zip(*(host.partition(":") for host in hosts), strict=True)
        options |= {"host": ",".join(names), "port": ",".join(ports)}
    return f"{url.drivername}:///{path}?{urlencode(options, quote_via=quote)}".removesuffix("?")


def _unwrap(text: str) -> str:
    text = _PADDING.sub("", text)
    return _unwrap(text[1:-1]) if len(text) > 1 and text[0] + text[-1] in _QUOTES else text


def _sqlite(rest: str, migrate: bool) -> StoreFactory:
    if rest in ("", "/", "/:memory:"):
        raise ValueError(
            "a SQLite store in memory would not survive a restart; name a file, as in "
            "sqlite:///jobs.db, or use aiodefer.Scheduler"
        )
    if not rest.startswith("/") or rest.endswith("/") or "?" in rest or "\0" in rest:
        raise ValueError(f"a SQLite URL names a file, with no host and no options; {_FORMS}")
    if rest[-1] in "".join(_QUOTES):
        raise ValueError(f"the store's URL ends with a quote that nothing opened; {_FORMS}")
    # Now, so that a later chdir cannot move the store.
    path = Path(os.path.expanduser(rest[1:])).absolute()
    return lambda: SqliteStore(path, migrate)


def _postgres(text: str, schema: str | None, migrate: bool) -> StoreFactory:
    try:
        from .postgres.server import Server
        from .postgres.store import PostgresStore
        from .postgres.url import parse
    except ImportError as error:
        raise missing_extra("a PostgreSQL store", "psycopg", "postgres") from error
    server = Server(parse(text))
    return lambda: PostgresStore(server, schema, migrate)
