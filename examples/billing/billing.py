"""Subscriptions that renew on each customer's own day, with dunning and a nightly reconciliation.

An invoice goes through the stages render, charge and mail. Each is a job, with its own policy.
"""

from datetime import date, timedelta
from typing import Protocol

from sqlalchemy import ForeignKey, Index, String, UniqueConstraint, select
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from deadpool import CatchUp, Daily, Deadline, Intent, IntentJob, Job, Monthly, Retry, Run, Schedule, Snooze, Stage

DUNNING_DAYS = (1, 3, 7)


class Base(DeclarativeBase):
    pass


class Subscription(Intent, Base):
    __tablename__ = "subscriptions"
    # Keeps the check of Renew's deadline quick, however many subscriptions there are.
    __table_args__ = (Index("ix_subscriptions_job_deadline", "job_state", "job_due_at", "job_scheduled_for"),)
    id: Mapped[int] = mapped_column(primary_key=True)
    day: Mapped[int]
    zone: Mapped[str] = mapped_column(String(64))
    cents: Mapped[int]


class Invoice(Intent, Base):
    __tablename__ = "invoices"
    __table_args__ = (UniqueConstraint("subscription_id", "month"),)
    __stage__ = "stage"
    id: Mapped[int] = mapped_column(primary_key=True)
    subscription_id: Mapped[int] = mapped_column(ForeignKey("subscriptions.id"))
    month: Mapped[str] = mapped_column(String(7))
    starts_on: Mapped[date]
    cents: Mapped[int]
    stage: Mapped[str] = mapped_column(String(20), default="render")
    text: Mapped[str | None] = mapped_column(String(200))
    declines: Mapped[int] = mapped_column(default=0)


class Provider(Protocol):
    def charge(self, subscription_id: int, cents: int, *, key: str) -> bool:
        """Returns False if the card is declined. Given a key that it has seen, it repeats its earlier answer."""

    def mail(self, subscription_id: int, text: str, *, key: str) -> None: ...

    def reconcile(self, day: date) -> None: ...


class Renew(IntentJob[Subscription]):
    misfire = CatchUp(12, after_pause=True)  # No month is dropped, by an outage or by a pause.
    deadline = Deadline(timedelta(hours=4))
    failure = Retry(max_attempts=5)

    def recurrence(self, subscription: Subscription) -> Schedule:
        # In a shorter month, the 31st is the last day.
        return Monthly(subscription.day, at="00:05", tz=subscription.zone)

    def perform(self, subscription: Subscription, run: Run) -> None:
        # scheduled_for is in the customer's zone, and is the same however late this runs.
        day = run.scheduled_for.date()
        this_month = {"subscription_id": subscription.id, "month": f"{day:%Y-%m}"}
        # A customer who changes their day or their zone can have a second instant in one month.
        if not run.session.scalar(select(Invoice.id).filter_by(**this_month)):
            run.session.add(Invoice(**this_month, starts_on=day, cents=subscription.cents))


class Render(IntentJob[Invoice]):
    stage = Stage("render")

    def perform(self, invoice: Invoice, run: Run) -> None:
        invoice.text = f"{invoice.cents / 100:.2f} for the month from {invoice.starts_on}"
        run.next_stage("charge")


class UsesProvider:
    failure: Retry | None = Retry(max_attempts=10, on=ConnectionError)

    def __init__(self, provider: Provider) -> None:
        self.provider = provider


class Charge(UsesProvider, IntentJob[Invoice]):
    stage = Stage("charge")

    def perform(self, invoice: Invoice, run: Run) -> None:
        # Under run.key alone, the provider would replay the first decline for ever. With run.attempt in the key, a
        # charge whose reply was lost would be made twice. So the key changes with each decline, and with nothing else.
        if self.provider.charge(invoice.subscription_id, invoice.cents, key=f"{run.key}:{invoice.declines}"):
            run.next_stage("mail")
        elif invoice.declines == len(DUNNING_DAYS):
            run.next_stage("unpaid")  # No job has this stage, so the invoice waits there for a person.
        else:
            days_so_far, next_day = (0, *DUNNING_DAYS)[invoice.declines : invoice.declines + 2]
            invoice.declines += 1  # A snooze keeps the session's writes.
            raise Snooze(timedelta(days=next_day - days_so_far))


class Mail(UsesProvider, IntentJob[Invoice]):
    stage = Stage("mail")

    def perform(self, invoice: Invoice, run: Run) -> None:
        self.provider.mail(invoice.subscription_id, f"Paid: {invoice.text}", key=run.key)


class Reconcile(UsesProvider, Job):
    repeat = Daily("02:00", tz="UTC")
    deadline = Deadline(timedelta(hours=4))  # If it has not succeeded by 06:00, health and the metrics say so.

    def perform(self, run: Run) -> None:
        self.provider.reconcile(run.scheduled_for.date() - timedelta(days=1))


def jobs(provider: Provider) -> list[Job | IntentJob]:
    return [Renew(), Render(), Charge(provider), Mail(provider), Reconcile(provider)]
