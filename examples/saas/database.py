"""The service's own tables, and how an endpoint reaches them."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Depends, HTTPException, Path, Request
from sqlalchemy import ForeignKey, select
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

Database = async_sessionmaker[AsyncSession]


class Base(DeclarativeBase):
    pass


class Account(Base):
    __tablename__ = "accounts"

    id: Mapped[int] = mapped_column(primary_key=True)
    email: Mapped[str]
    plan: Mapped[str] = mapped_column(default="trial")


class Note(Base):
    __tablename__ = "notes"

    account_id: Mapped[int] = mapped_column(ForeignKey(Account.id), primary_key=True)
    title: Mapped[str] = mapped_column(primary_key=True)
    text: Mapped[str]


@asynccontextmanager
async def open_database(url: str) -> AsyncIterator[Database]:
    engine = create_async_engine(url)
    try:
        yield async_sessionmaker(engine, expire_on_commit=False)
    finally:
        await engine.dispose()


async def create_tables(database: Database) -> None:
    """Stands in for the service's migrations."""
    async with database.begin() as session:
        connection = await session.connection()
        await connection.run_sync(Base.metadata.create_all)


async def read_notes(database: Database, account_id: int) -> list[Note]:
    query = select(Note).filter_by(account_id=account_id).order_by(Note.title)
    async with database() as session:
        return list(await session.scalars(query))


async def get_database(request: Request) -> Database:
    return request.state.database


DatabaseDep = Annotated[Database, Depends(get_database)]


async def get_account(
    account_id: Annotated[int, Path(gt=0, lt=2**31)], database: DatabaseDep
) -> Account:
    """Finds the account that the path names. A real service would check the login here."""
    async with database() as session:
        account = await session.get(Account, account_id)
    if account is None:
        raise HTTPException(404, "there is no such account")
    return account


AccountDep = Annotated[Account, Depends(get_account)]
