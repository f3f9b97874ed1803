"""An async job inside a FastAPI application. Needs fastapi, uvicorn and aiosqlite: `uvicorn fastapi_app:app`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta

from fastapi import FastAPI
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from deadpool import Deadpool, Job, Retry, Run


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    confirmed: Mapped[bool] = mapped_column(default=False)


class ConfirmOrder(Job):
    concurrency = None
    timeout = timedelta(seconds=30)
    failure = Retry(max_attempts=5)

    async def perform(self, run: Run) -> None:
        await asyncio.sleep(0.05)  # Stands for a call to the warehouse, with run.key as its idempotency key.
        order = await run.async_session.get_one(Order, run.payload)
        order.confirmed = True


engine = create_async_engine("sqlite+aiosqlite:///shop.db")
pool = Deadpool("sqlite:///shop.db", [ConfirmOrder()], async_engine=engine)


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    async with pool:
        yield
    await engine.dispose()


app = FastAPI(lifespan=lifespan)


@app.post("/orders")
async def place_order() -> int:
    # The order and its job commit together, or neither does.
    async with AsyncSession(engine) as session, session.begin():
        session.add(order := Order())
        await session.flush()
        await pool.submit(ConfirmOrder, order.id, session=session)
        return order.id


@app.get("/orders/{id}/confirmed")
async def is_confirmed(id: int) -> bool:
    async with AsyncSession(engine) as session:
        order = await session.get(Order, id)
        return order is not None and order.confirmed
