"""Mail to a customer."""

from aiodefer import Retry
from aiodefer.durable import Tasks, resource

from .database import Account
from .resources import Resources

tasks = Tasks()


@tasks.task("mail", retry=Retry(5), timeout=30)
async def mail(account_id: int, text: str) -> None:
    resources = resource(Resources)
    async with resources.database() as session:
        account = await session.get_one(Account, account_id)
    await resources.send_mail(account.email, text)
