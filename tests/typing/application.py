"""An application as its author would type it. Lines that a checker must refuse say so."""

from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import assert_type

from sqlalchemy import ColumnElement
from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, scoped_session

from deadpool import (
    AfterEach,
    AtMost,
    Batch,
    CatchUp,
    Daily,
    Deadpool,
    Intent,
    IntentJob,
    Job,
    Quota,
    Rate,
    Retry,
    Run,
    Schedule,
)
from deadpool.testing import Simulation, make_run


class Base(DeclarativeBase):
    pass


class Email(Intent, Base):
    __tablename__ = "emails"
    __tenant__ = "account_id"
    id: Mapped[int] = mapped_column(primary_key=True)
    account_id: Mapped[int]


class Nightly(Job):
    name = "nightly"
    repeat = Daily("03:00", tz="UTC") | Daily("04:00", tz="UTC").on_business_days()
    concurrency = AtMost(2, key="bank")
    misfire = CatchUp(3, grace=timedelta(minutes=5))
    failure = Retry(3, on=(OSError, KeyError))
    isolation = "process"

    def __init__(self) -> None:
        self.timeout = None

    def perform(self, run: Run) -> None:
        assert_type(run.session, Session)
        run.checkpoint({"page": 1})

    def handle_failure(self, run: Run, error: Exception) -> timedelta | None:
        return super().handle_failure(run, error)


class Poll(Job):
    repeat = AfterEach(timedelta(seconds=5))

    async def may_run(self, run: Run) -> bool:
        return True

    async def perform(self, run: Run) -> None:
        await run.checkpoint()
        assert_type(await pool.submit(Nightly, session=run.async_session), int)
        assert_type(run.async_session, AsyncSession)


class Send(IntentJob[Email]):
    def eligible(self) -> ColumnElement[bool]:
        return Email.job_attempts < 5

    def order(self) -> list[ColumnElement[int]]:
        return [Email.account_id.desc()]

    def quota(self, tenant: int, session: Session) -> Quota:
        return Quota(rate=Rate(100, per=timedelta(minutes=1)), at_most=5)

    def recurrence(self, email: Email) -> Schedule | None:
        return None

    def archive(self, emails: Sequence[Email], session: Session) -> None:
        pass

    def perform_batch(self, batch: Batch[Email], run: Run) -> None:
        for email in batch:
            assert_type(email.job_due_at, datetime)


pool: Deadpool = Deadpool("sqlite:///app.db", [Nightly(), Poll(), Send().using(keep=timedelta(days=1))])
assert_type(pool.submit("nightly", {"a": 1}), int)
Nightly().perform(make_run(attempt=2))
with Simulation([Nightly(), Send()], start=datetime.now(UTC)) as sim:
    assert_type(sim.pool.status()[0].lag, timedelta)


class ForgotTheRun(Job):
    def perform(self) -> None: ...  # refused


class ForgotTheRow(IntentJob[Email]):
    def perform(self, run: Run) -> None: ...  # refused


class WrongRow(IntentJob[Email]):
    def perform(self, row: str, run: Run) -> None: ...  # refused


class WrongPolicy(Job):
    timeout = 30  # refused


@dataclass
class ExportArgs:
    account_id: int


class Export(Job[ExportArgs]):
    def perform(self, run: Run[ExportArgs]) -> None:
        print(run.payload.account_id + 1)
        print(run.payload.acount_id)  # refused


class ExportOfText(Job[ExportArgs]):
    def perform(self, run: Run[str]) -> None: ...  # refused


def submit_exports(pool: Deadpool) -> list[int]:
    return pool.submit_many(Export, [ExportArgs(1)])


def submit_in_scoped_sessions(plain: scoped_session[Session], awaited: async_scoped_session[AsyncSession]) -> object:
    assert_type(pool.submit(Nightly, session=plain), int)
    assert_type(pool.submit_many(Nightly, [1], session=plain), list[int])
    pool.rerun(Send, 1, session=plain)
    return assert_type(pool.submit(Nightly, session=awaited), Awaitable[int])


JOBS = [Nightly(), Send()]
Deadpool("sqlite:///app.db", JOBS)
Simulation(JOBS, start=datetime.now(UTC))
