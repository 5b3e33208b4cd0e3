"""libpq's settings, from a URL or from its `key=value` form.

A slip can put a password anywhere in the text, so no error repeats it. libpq's own errors do.
"""

import re
from difflib import get_close_matches
from urllib.parse import unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict

_OPTIONS = [option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()]

# asyncpg's `ssl` takes these, as well as the values of `sslmode`.
_SSL_FLAGS = {"true": "require", "1": "require", "false": "disable", "0": "disable"}

# As libpq splits it: a ? before the first @ is part of the password.
_URL = re.compile(r"(postgresql://(?:[^@/]*@)?[^?]*)\??(.*)", re.DOTALL)
_PAIR = re.compile(r"([^\s=]+)\s*=\s*(?:'(?:\\.|[^'\\])*'|(?:\\.|\S)*)")
_STRAY_PASSWORD = re.compile(r"(passw(or)?d|pwd)\s*[=:]", re.IGNORECASE)

_UNREADABLE = (
    "the PostgreSQL URL cannot be read, and is not shown because it may hold a password; write "
    "postgresql://user:password@host:port/database?option=value&option=value, with libpq's "
    "options, and percent-encode any @ / ? & % or space inside a part"
)


def is_secret(option: str) -> bool:
    return any(word in option for word in ("password", "secret", "scram"))


def parse(text: str) -> dict[str, str]:
    if url := _URL.fullmatch(text):
        _check_escapes(text)
        pairs = _in_libpqs_spelling([pair for pair in url[2].split("&") if pair])
        _check_names([unquote(pair.partition("=")[0]) for pair in pairs if "=" in pair], url[2])
        text = f"{url[1]}?{'&'.join(pairs)}"
    else:
        _check_names(_PAIR.findall(text), "")
    try:
        settings = {name: str(value) for name, value in conninfo_to_dict(text).items()}
    except (psycopg.Error, ValueError):
        settings = None  # Raised outside this block, so that libpq's error is not its context.
    if (
        settings is None
        or "\0" in text
        or not re.fullmatch(r"\d{0,5}(,\d{0,5})*", settings.get("port", ""))
        or any(_STRAY_PASSWORD.search(settings[name]) for name in settings if not is_secret(name))
    ):
        raise ValueError(_UNREADABLE)
    return settings


def _check_escapes(url: str) -> None:
    # An unescaped @ or / cuts a password in two, and libpq takes a piece for the host, the port,
    # the user or the database. Those appear in messages.
    authority, _, rest = url.partition("://")[2].partition("/")
    if (
        authority.count("@") > 1
        or ("@" in authority and "password=" in authority.partition("?")[2])
        or ("?" not in authority and "@" in rest.partition("?")[0])
    ):
        raise ValueError(_UNREADABLE)


def _in_libpqs_spelling(pairs: list[str]) -> list[str]:
    """Translate asyncpg's `ssl`, and drop Prisma's `pgbouncer`: a pooler needs no notice."""
    translated = []
    for pair in pairs:
        name, _, value = pair.partition("=")
        if name == "ssl":
            translated.append(f"sslmode={_SSL_FLAGS.get(value.lower(), value)}")
        elif name != "pgbouncer":
            translated.append(pair)
    return translated


def _check_names(names: list[str], query: str) -> None:
    """Refuse an unknown option, by name unless the name may be a piece of a password."""
    may_be_secret = "@" in query
    for name in names:
        if name not in _OPTIONS and name != "requiressl":
            likely = get_close_matches(name.lower(), _OPTIONS, 1, 0.8)
            is_joined = re.search(r"\W|(pass(wo?r?d)|pwd).", name, re.IGNORECASE)
            if is_joined or (may_be_secret and not likely):
                raise ValueError(_UNREADABLE)
            remedy = (
                f"did you mean {likely[0]!r}?" if likely else "remove it, or use one of libpq's"
            )
            raise ValueError(f"PostgreSQL has no connection option {name!r}; {remedy}")
        may_be_secret |= is_secret(name)
