"""Notes that save themselves once the typing stops."""

from typing import Annotated

from fastapi import APIRouter, Body, Path

from aiodefer import Debounce
from aiodefer.integrations.fastapi import SchedulerDep

from .database import AccountDep, Database, DatabaseDep, Note, read_notes

router = APIRouter()


async def save(database: Database, note: Note) -> None:
    async with database.begin() as session:
        await session.merge(note)


@router.put("/accounts/{account_id}/notes/{title}", status_code=204)
async def edit_note(
    account: AccountDep,
    title: Annotated[str, Path(max_length=200)],
    text: Annotated[str, Body(embed=True)],
    database: DatabaseDep,
    scheduler: SchedulerDep,
) -> None:
    note = Note(account_id=account.id, title=title, text=text)
    await scheduler.schedule(Debounce(2), save, database, note, key=(account.id, title))


@router.get("/accounts/{account_id}/notes")
async def list_notes(account: AccountDep, database: DatabaseDep) -> dict[str, str]:
    return {note.title: note.text for note in await read_notes(database, account.id)}
