"""How to reach a PostgreSQL server, and how to speak of it without giving its password away."""

import os
import re
from typing import Any, TypeAlias
from urllib.parse import quote

import psycopg
from psycopg.abc import Buffer
from psycopg.adapt import Loader
from psycopg.types.numeric import Int8Dumper

from aiodefer._log import logger
from aiodefer.durable._store.base import PATIENCE

from .url import is_secret

Connection: TypeAlias = psycopg.Connection[tuple[Any, ...]]

# So that a server which has vanished is noticed in seconds. The URL can override each.
_DEFAULTS = {
    "connect_timeout": int(PATIENCE),
    "tcp_user_timeout": int(2000 * PATIENCE),
    "keepalives_idle": int(PATIENCE),
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "fallback_application_name": "aiodefer",
}

# What the settings in a label look like. Any other may be two parts that a slip has joined.
_PLAIN = {
    "user": r"[\w.@-]*",
    "host": r"((/[\w./@-]*(:[\w-]+){2}|[\w./-]*|[\da-fA-F.]*(:[\da-fA-F.]*){2,}(%\w+)?)(,|$))*",
    "dbname": r"[\w.-]*",
}

_GRANT_REMEDY = (
    "check that the search_path names a schema that exists, and GRANT the role USAGE on it (and "
    "CREATE, to make the store) and the use of its tables; only their owner can upgrade them, with "
    "`aiodefer migrate`, and `aiodefer migrate --sql` prints the statements and the grants"
)


class LenientText(Loader):
    def load(self, data: Buffer) -> str:
        return str(data, "utf-8", "surrogateescape")  # As `to_text`, less two calls a value.


class Server:
    """The one object that holds a URL's secrets. `label` and `explain` are safe to show."""

    def __init__(self, settings: dict[str, str]) -> None:
        self._settings: dict[str, Any] = _DEFAULTS | settings
        if "," in (settings.get("host") or settings.get("hostaddr") or os.getenv("PGHOST", "")):
            self._settings.setdefault("target_session_attrs", "read-write")
        self._secrets = [value for name, value in settings.items() if is_secret(name)]
        doubtful = [
            name
            for name, plain in _PLAIN.items()
            if not re.fullmatch(plain, settings.get(name, ""))
        ]
        self._is_doubtful = bool(doubtful)
        self.label = _to_label(settings | dict.fromkeys(doubtful, "***"))

    def connect(self) -> Connection:
        connection = self._connect("UTF8")
        if connection.info.parameter_status("server_encoding") == "SQL_ASCII":
            # Such a server stores any bytes, but refuses to send bad ones to a UTF-8 client.
            connection.close()
            connection = self._connect("SQL_ASCII")
        connection.adapters.register_loader("text", LenientText)
        # Or the type would vary with the size.
        connection.adapters.register_dumper(int, Int8Dumper)
        connection.add_notice_handler(_log_own_warning)
        return connection

    def _connect(self, encoding: str) -> Connection:
        # With prepared statements, one client's name for COMMIT is another's for a query, once a
        # pooler has handed the session on.
        settings: dict[str, Any] = self._settings | {"client_encoding": encoding}
        return psycopg.connect(**settings, autocommit=True, prepare_threshold=None)

    def explain(self, error: psycopg.Error) -> str:
        reason = " ".join((error.diag.message_primary or str(error)).split())
        if self._is_doubtful:
            reason = re.sub("[\"'].*", "***", reason)  # Servers quote names, whole or in part.
        for secret in filter(str.strip, self._secrets):
            reason = reason.replace(" ".join(secret.split()), "***")
        remedy = "check the server and the URL, then try again"
        if isinstance(
            error, psycopg.errors.InsufficientPrivilege | psycopg.errors.InvalidSchemaName
        ):
            remedy = _GRANT_REMEDY
        elif "aiodefer_job_ids was set back" in reason:
            remedy = "then try again"
        elif "unsupported startup parameter" in reason:
            remedy = "PgBouncer refuses that option, so set it with ALTER ROLE ... SET instead"
        return f"cannot use the store at {self.label}: {reason.rstrip('?.')}; {remedy}"


def _log_own_warning(notice: psycopg.errors.Diagnostic) -> None:
    """Pass on what the store's functions warn of."""
    if notice.severity_nonlocalized == "WARNING" and "aiodefer_" in (notice.context or ""):
        logger.warning("%s", notice.message_primary)


def _to_label(settings: dict[str, str]) -> str:
    """Built from the harmless settings, so that no secret can be overlooked."""
    user = f"{settings['user']}@" if "user" in settings else ""
    host = quote(settings.get("host", ""), safe=",:*")  # It may be a socket's directory.
    port = f":{settings['port']}" if "port" in settings else ""
    return f"postgresql://{user}{host}{port}/{settings.get('dbname', '')}"
