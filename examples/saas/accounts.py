"""Signing up."""

from datetime import timedelta
from typing import Annotated

from fastapi import APIRouter, Body

from aiodefer.integrations.fastapi import JobsDep

from .database import Account, AccountDep, DatabaseDep
from .mail import mail
from .trials import trial

router = APIRouter()


@router.post("/accounts", status_code=201)
async def sign_up(
    email: Annotated[str, Body(embed=True)], database: DatabaseDep, jobs: JobsDep
) -> dict[str, int]:
    async with database.begin() as session:
        account = Account(email=email)
        session.add(account)
        await session.flush()  # This gives the account its id.
        await jobs.schedule(0, mail, account.id, "Welcome", connection=session)
        await jobs.schedule(timedelta(days=1), mail, account.id, "Some tips", connection=session)
        await jobs.schedule(0, trial, account.id, key=f"trial:{account.id}", connection=session)
    return {"id": account.id}


@router.get("/accounts/{account_id}")
async def show_account(account: AccountDep) -> dict[str, str]:
    return {"email": account.email, "plan": account.plan}
