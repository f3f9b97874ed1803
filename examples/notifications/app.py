"""A multi-tenant notification service. From this folder:

alembic upgrade head
python seed.py
deadpool run app:pool --drain
deadpool status --app app:pool
"""

from collections.abc import Callable
from datetime import timedelta

from models import DATABASE_URL, Account, Digest, Notification
from sqlalchemy import ColumnElement
from sqlalchemy.orm import Session

from deadpool import Daily, Deadpool, IntentJob, Quota, Rate, Retry, Run, Schedule


class SendNotifications(IntentJob[Notification]):
    failure = Retry(max_attempts=8, on=ConnectionError)
    timeout = timedelta(seconds=30)
    keep = timedelta(days=90)

    def __init__(self, send: Callable[[str, str, str], None]) -> None:
        self.send = send

    def quota(self, tenant: int, session: Session) -> Quota:
        account = session.get_one(Account, tenant)
        # A quota of nothing holds a tenant without its rows being read; eligible() would have to pass over each.
        allowed = 0 if account.suspended else account.per_minute
        return Quota(rate=Rate(allowed, per=timedelta(minutes=1)), at_most=5)

    def eligible(self) -> ColumnElement[bool]:
        return Notification.address != ""

    def perform(self, notification: Notification, run: Run) -> None:
        self.send(notification.address, notification.text, run.key)
        notification.sent_at = run.now().replace(tzinfo=None)


class WriteDigests(IntentJob[Digest]):
    def recurrence(self, digest: Digest) -> Schedule:
        return Daily("08:00", tz=digest.zone)

    def perform(self, digest: Digest, run: Run) -> None:
        # Commits with the digest's move to tomorrow, so each day makes exactly one.
        text = f"Your digest for {run.scheduled_for:%A %d %B}"
        run.session.add(Notification(account_id=digest.account_id, address=digest.address, text=text))


def send(address: str, text: str, idempotency_key: str) -> None:
    print(f"to {address}: {text}")


pool = Deadpool(DATABASE_URL, [SendNotifications(send), WriteDigests()])
