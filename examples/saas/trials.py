"""A trial that ends with a payment, or after two weeks."""

from datetime import timedelta
from typing import Annotated, Literal

from fastapi import APIRouter, Body, HTTPException

from aiodefer import Retry
from aiodefer.durable import Tasks, resource, steps
from aiodefer.integrations.fastapi import JobsDep

from .database import Account, AccountDep
from .mail import mail
from .resources import Resources

router = APIRouter()
tasks = Tasks()


@tasks.task("trial", retry=Retry(5), timeout=30)
async def trial(account_id: int) -> None:
    try:
        plan = await steps.receive("paid", str, timeout=timedelta(days=14))
    except TimeoutError:
        plan = "free"
    await steps.run("change plan", change_plan, account_id, plan)
    await steps.run("confirm", mail, account_id, f"You are now on the {plan} plan")


async def change_plan(account_id: int, plan: str) -> None:
    async with resource(Resources).database.begin() as session:
        account = await session.get_one(Account, account_id)
        account.plan = plan


@router.post("/accounts/{account_id}/payment", status_code=204)
async def pay(
    account: AccountDep, plan: Annotated[Literal["pro", "team"], Body(embed=True)], jobs: JobsDep
) -> None:
    if not await jobs.send(f"trial:{account.id}", "paid", plan):
        raise HTTPException(409, "this account's trial is over")
