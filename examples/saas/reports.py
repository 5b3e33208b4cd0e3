"""A report on Monday morning, wherever the customer lives."""

from datetime import datetime
from typing import Annotated

from fastapi import APIRouter, Body, HTTPException

from aiodefer import Cron, Retry
from aiodefer.durable import Tasks, resource
from aiodefer.integrations.fastapi import JobsDep

from .database import AccountDep, read_notes
from .mail import mail
from .resources import Resources

router = APIRouter()
tasks = Tasks()


@tasks.task("report", retry=Retry(5), timeout=30)
async def report(account_id: int) -> None:
    notes = await read_notes(resource(Resources).database, account_id)
    await mail(account_id, f"Notes in your account: {len(notes)}")


@router.put("/accounts/{account_id}/report")
async def subscribe(
    account: AccountDep, zone: Annotated[str, Body(embed=True)], jobs: JobsDep
) -> dict[str, datetime]:
    try:
        mondays = Cron("0 8 * * MON", tz=zone)
    except ValueError as error:
        raise HTTPException(422, str(error)) from error
    key = f"report:{account.id}"
    job = await jobs.schedule(mondays, report, account.id, key=key, on_conflict="update")
    return {"next": job.due_at}


@router.delete("/accounts/{account_id}/report", status_code=204)
async def unsubscribe(account: AccountDep, jobs: JobsDep) -> None:
    await jobs.cancel(f"report:{account.id}")
