"""A small application's tables, shared by the tests and the worker processes that they start."""

from collections import Counter

from sqlalchemy import Double, String, insert, select
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from deadpool import Intent


class Base(DeclarativeBase):
    pass


class Task(Intent, Base):
    __tablename__ = "tasks"
    id: Mapped[int] = mapped_column(primary_key=True)
    note: Mapped[str | None] = mapped_column(String(100))


class Message(Intent, Base):
    __tablename__ = "messages"
    __tenant__ = "account"
    id: Mapped[int] = mapped_column(primary_key=True)
    account: Mapped[int | None]
    note: Mapped[str | None] = mapped_column(String(100))


class Effect(Base):
    """Something that a job did. Nothing here is unique, so a doubled effect shows as two rows."""

    __tablename__ = "effects"
    id: Mapped[int] = mapped_column(primary_key=True)
    what: Mapped[str] = mapped_column(String(200))
    at: Mapped[float | None] = mapped_column(Double)


def add(engine, model, count=1, **columns):
    with engine.begin() as connection:
        connection.execute(insert(model), [{"note": None, **columns}] * count)


def rows(engine, model):
    with Session(engine) as session:
        return session.scalars(select(model).order_by(model.id)).all()


def states(engine, model):
    with engine.connect() as connection:
        return Counter(connection.scalars(select(model.job_state)))


def effects(engine):
    with engine.connect() as connection:
        return connection.scalars(select(Effect.what).order_by(Effect.id)).all()
