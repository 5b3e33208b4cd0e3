"""What a worker opens once, for all its jobs."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from .database import Database, Note, open_database
from .settings import Settings


@dataclass
class Resources:
    database: Database
    send_mail: Callable[[str, str], Awaitable[None]]
    render: Callable[[Note], Awaitable[str]]


@asynccontextmanager
async def open_resources() -> AsyncIterator[Resources]:
    async with open_database(Settings().database_url) as database:
        yield Resources(database, send_mail=print_mail, render=render_slowly)


async def print_mail(address: str, text: str) -> None:
    """Stands in for a mail provider."""
    print(f"Mail to {address!r}: {text!r}", flush=True)


async def render_slowly(note: Note) -> str:
    """Stands in for slow work, such as making a PDF."""
    await asyncio.sleep(0.5)
    return f"{note.title}: {note.text}"
