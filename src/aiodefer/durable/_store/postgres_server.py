"""How to reach a PostgreSQL server, and how to speak of it without giving its password away."""

from typing import Any, TypeAlias
from urllib.parse import quote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from .base import PATIENCE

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


class Server:
    """The one object that holds a URL's secrets. `label` and `explain` are safe to show."""

    def __init__(self, url: str) -> None:
        settings = _parse(url)
        if settings is None:
            raise ValueError(
                "the PostgreSQL URL cannot be read, and is not shown because it may hold a "
                "password; write postgresql://user:password@host:port/database?option=value, "
                "with libpq's options, and percent-encode any @ / ? & % or space inside a part"
            )
        self._settings: dict[str, Any] = _DEFAULTS | settings | {"client_encoding": "UTF8"}
        self._secrets = [
            value for name, value in settings.items() if "password" in name or "secret" in name
        ]
        self.label = _to_label(settings)

    def connect(self) -> Connection:
        # Nothing may stay on the server's session, which a pooler hands from client to client.
        # With prepared statements, one client's name for COMMIT is another's for a query.
        return psycopg.connect(**self._settings, autocommit=True, prepare_threshold=None)

    def explain(self, error: psycopg.Error) -> str:
        reason = error.diag.message_primary or str(error)
        for secret in filter(None, self._secrets):
            reason = reason.replace(secret, "***")
        return (
            f"cannot use the store at {self.label}: {' '.join(reason.split())}; "
            "check the server and the URL, then try again"
        )


def _to_label(settings: dict[str, str]) -> str:
    """Built from the harmless settings, so that no secret can be overlooked."""
    user = f"{settings['user']}@" if "user" in settings else ""
    host = quote(settings.get("host", ""), safe=",:")  # It may be a socket's directory.
    port = f":{settings['port']}" if "port" in settings else ""
    return f"postgresql://{user}{host}{port}/{settings.get('dbname', '')}"


def _parse(url: str) -> dict[str, str] | None:
    """The settings in `url`, or None if it is malformed. libpq's own errors quote the password."""
    try:
        settings = {name: str(value) for name, value in conninfo_to_dict(url).items()}
    except (psycopg.Error, ValueError):
        return None
    # An unescaped @ or / cuts a password in two, and libpq takes a piece for the host, the port,
    # the user or the database. Those appear in messages.
    authority, _, rest = url.partition("://")[2].partition("/")
    ports = settings.get("port", "").replace(",", "")
    if (
        "\0" in url
        or authority.count("@") > 1
        or ("@" in authority and "password=" in authority.partition("?")[2])
        or ("?" not in authority and "@" in rest.partition("?")[0])
        or (ports and not ports.isdecimal())
    ):
        return None
    return settings
