"""Orders that expire unless they are paid, and a nightly report, under any number of workers.

    pip install 'aiodefer[durable,fastapi]' sqlalchemy uvicorn
    uvicorn examples.orders:app --workers 4

    curl -X POST localhost:8000/orders
    curl -X POST localhost:8000/orders/ID/pay
    aiodefer jobs sqlite:///shop.db

Kill it whenever you like: an order and its expiry are one commit, so each unpaid order still
expires, and each night has one report. For PostgreSQL, install the extra `postgres` and set
DATABASE_URL=postgresql+psycopg://...
"""

import os
from contextlib import suppress
from uuid import UUID, uuid4

from fastapi import FastAPI, HTTPException
from sqlalchemy import create_engine, func, select, update
from sqlalchemy.exc import IntegrityError, ProgrammingError
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, sessionmaker
from sqlalchemy.schema import CreateTable

from aiodefer import Cron, Retry, current_run
from aiodefer.durable import DurableScheduler
from aiodefer.integrations.fastapi import lifespan

DATABASE_URL = os.environ.get("DATABASE_URL", "sqlite:///shop.db")
SECONDS_TO_PAY = float(os.environ.get("SECONDS_TO_PAY", 15 * 60))
REPORT_CRON = os.environ.get("REPORT_CRON", "30 2 * * *")

# SQLite's writers must take turns, and PgBouncer cannot keep prepared statements apart.
options = {"timeout": 30} if DATABASE_URL.startswith("sqlite") else {"prepare_threshold": None}
engine = create_engine(DATABASE_URL, connect_args=options)
transaction = sessionmaker(engine).begin

jobs = DurableScheduler(engine.url)
app = FastAPI(lifespan=lifespan(jobs))


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"

    id: Mapped[UUID] = mapped_column(primary_key=True)
    state: Mapped[str] = mapped_column(default="open")


# Stands in for the shop's migrations. Of the workers that start together, one wins.
with suppress(IntegrityError, ProgrammingError), engine.begin() as connection:
    connection.execute(CreateTable(Order.__table__, if_not_exists=True))


def close_order(session: Session, order_id: UUID, state: str) -> bool:
    """Only an open order changes, so it does no harm if a job runs twice, or races a payment."""
    change = update(Order).filter_by(id=order_id, state="open").values(state=state)
    return session.execute(change).rowcount == 1


@jobs.task("expire-order", retry=Retry(5), timeout=60)
def expire(order_id: UUID) -> None:
    with transaction() as session:
        has_expired = close_order(session, order_id, "expired")
    if has_expired:
        print(f"Order {order_id} has expired", flush=True)


@jobs.scheduled(Cron(REPORT_CRON, tz="Europe/Berlin"), name="nightly-report")
def report() -> None:
    with transaction() as session:
        counts = dict(session.execute(select(Order.state, func.count()).group_by("state")).all())
    print(f"Report for {current_run().due_at.isoformat()}: {counts}", flush=True)


@app.post("/orders")
def place_order() -> dict[str, str]:
    order_id = uuid4()
    with transaction() as session:
        session.add(Order(id=order_id))
        # With an AsyncSession, write `await jobs.schedule(...)`.
        job = jobs.schedule_blocking(
            SECONDS_TO_PAY, expire, order_id, key=f"order:{order_id}", connection=session
        )
    return {"id": str(order_id), "pay_by": job.due_at.isoformat()}


@app.post("/orders/{order_id}/pay")
def pay(order_id: UUID) -> dict[str, str]:
    with transaction() as session:
        if not close_order(session, order_id, "paid"):
            raise HTTPException(409, "there is no such open order")
        jobs.cancel_blocking(f"order:{order_id}", connection=session)
    return {"state": "paid"}


@app.get("/orders")
def list_orders() -> dict[UUID, str]:
    with transaction() as session:
        return {order.id: order.state for order in session.scalars(select(Order))}
