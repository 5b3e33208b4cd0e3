"""Which store a URL names."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

from aiodefer.integrations._extras import missing_extra

from .base import Store
from .sqlite import SqliteStore

_FORMS = (
    "write sqlite:///relative/path.db, sqlite:////absolute/path.db "
    "or postgresql://user:password@host/database"
)

StoreFactory: TypeAlias = Callable[[], Store]


def to_store_factory(url: object) -> StoreFactory:
    """Check `url`, touching no file or network. No message repeats it: it may hold a password."""
    if not isinstance(url, str):
        raise TypeError(f"the store's URL must be a str, not a {type(url).__name__}; {_FORMS}")
    match = re.match(r"([A-Za-z][A-Za-z0-9+.-]*)://", url)
    if match is None:
        raise ValueError(f"the store's URL must begin with a scheme; {_FORMS}")
    scheme, rest = match[1], url[match.end() :]
    if scheme not in _SCHEMES:
        raise ValueError(f"there is no store for the URL scheme {scheme!r}; {_FORMS}")
    return _SCHEMES[scheme](rest)


def _sqlite(rest: str) -> StoreFactory:
    if rest in ("", "/:memory:"):
        raise ValueError(
            "a SQLite store in memory would not survive a restart; name a file, as in "
            "sqlite:///jobs.db, or use aiodefer.Scheduler"
        )
    if not rest.startswith("/") or rest.endswith("/") or "?" in rest or "\0" in rest:
        raise ValueError(f"a SQLite URL names a file, with no host and no options; {_FORMS}")
    path = Path(rest[1:]).absolute()  # Now, so that a later chdir cannot move the store.
    return lambda: SqliteStore(path, f"sqlite:///{path}")


def _postgres(rest: str) -> StoreFactory:
    try:
        from .postgres import PostgresStore
        from .postgres_server import Server
    except ImportError as error:
        raise missing_extra("a PostgreSQL store", "psycopg", "postgres") from error
    server = Server(f"postgresql://{rest}")
    return lambda: PostgresStore(server)


_SCHEMES: dict[str, Callable[[str], StoreFactory]] = {
    "sqlite": _sqlite,
    "postgresql": _postgres,
    "postgres": _postgres,
}
