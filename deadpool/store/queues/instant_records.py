"""Keeps a record of each instant of a recurring row that failed or was skipped, since the row itself moves on."""

import json
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from sqlalchemy import select, update

from deadpool.grouping import grouped
from deadpool.model.claim import Claim, Detour, Missed, Outcome, Position
from deadpool.model.intent import DONE, FAILED, SKIPPED
from deadpool.model.spec import Spec
from deadpool.rules.deadlines import LATE_REASONS
from deadpool.store.db.transaction import Transaction
from deadpool.store.queues.attempt_history import id_as_text, stored_error
from deadpool.store.queues.lookup import key_of

if TYPE_CHECKING:
    from deadpool.store.queues.queue import Queue

KEPT_FOR = timedelta(days=30)


def row_key(queue: "Queue", id: object) -> str:
    """What names a row in its records."""
    return id_as_text(key_of(queue, id))


def describe(transaction: Transaction, queue: "Queue", claims: Sequence[Claim]) -> None:
    """Tell these claims of the pauses that their instants may have fallen in, and of any detour that they are on."""
    spec, c = queue.spec, transaction.tables.pauses.c
    since = c.ended_at >= min(claim.scheduled_for for claim in claims)
    ended = select(c.began_at, c.ended_at).where(c.job == spec.name, since).order_by(c.ended_at)
    pauses = [(began, ended) for began, ended in transaction.execute(ended)]
    by_key = {row_key(queue, claim.id): claim for claim in claims if not claim.is_untouched}
    for claim in claims:
        claim.pauses = pauses
    if not by_key:
        return
    c = transaction.tables.instants.c
    retried = select(c.row_key, c.id, c.scheduled_for, c.attempts, c.is_retried, c.returns_to)
    retried = retried.where(c.job == spec.name, transaction.dialect.among(c.row_key, "keys"), c.returns_to.is_not(None))
    found = transaction.execute(retried.order_by(c.scheduled_for), {"keys": list(by_key)})
    for key, records in grouped(found, lambda record: record.row_key).items():
        claim = by_key[key]
        if own := next((each for each in records if each.scheduled_for == claim.scheduled_for), None):
            waiting = ((each.scheduled_for, each.attempts) for each in records if each.is_retried and each is not own)
            claim.detour = Detour(own.id, position_in(own.returns_to), next(waiting, None))


def write(transaction: Transaction, queue: "Queue", outcomes: Sequence[Outcome], now: datetime) -> None:
    """Note what these outcomes leave behind. A row that ends for good is its own record."""
    spec, instants, among = queue.spec, transaction.tables.instants, transaction.dialect.among
    c, moving = instants.c, [each for each in outcomes if each.moves_to]
    if resolved := [each.claim.detour.record_id for each in moving if each.claim.detour]:
        transaction.dialect.delete_by_id(transaction.connection, instants, resolved)
    succeeded = [row_key(queue, each.claim.id) for each in outcomes if each.state == DONE and not each.claim.detour]
    if spec.deadline and succeeded:
        late = update(instants).where(c.job == spec.name, among(c.row_key, "keys"), c.late_from.is_not(None))
        transaction.execute(late.values(late_from=None), {"keys": succeeded})
    records = [of_stretch(queue, each.claim, each.missed) for each in outcomes if each.missed]
    for each in moving:
        if each.state in (FAILED, SKIPPED) and not each.is_missed:
            error = stored_error(transaction, queue, each)
            records.append(of_instant(queue, each.claim, each.state, each.reason, error, now))
    add(transaction, records)


def add(transaction: Transaction, records: list[dict[str, Any]]) -> None:
    if records:
        transaction.dialect.insert_many(transaction.connection, transaction.tables.instants, records)


def of_instant(
    queue: "Queue", claim: Claim, state: str, reason: str | None, error: str | None, now: datetime
) -> dict[str, Any]:
    """The record of the claim's own instant."""
    spec = queue.spec
    is_late = spec.deadline and (state == FAILED or reason in LATE_REASONS)
    return {
        "job": spec.name,
        "row_key": row_key(queue, claim.id),
        "tenant_key": None if claim.tenant is None else id_as_text(claim.tenant),
        "state": state,
        "reason": reason,
        "scheduled_for": claim.scheduled_for,
        "missed": 0,
        "missed_until": None,
        "attempts": claim.attempt,
        "error": error,
        "finished_at": now,
        "late_from": claim.scheduled_for if is_late else None,
        "is_retried": False,
        "expires_at": expiry(spec, state, now),
    }


def of_stretch(queue: "Queue", claim: Claim, missed: Missed) -> dict[str, Any]:
    record = of_instant(queue, claim, SKIPPED, missed.reason, missed.note, missed.noted_at)
    times = {
        "scheduled_for": missed.first,
        "missed_until": missed.until,
        "late_from": record["late_from"] and missed.first,
    }
    return record | times | {"missed": missed.instants, "attempts": 0}


def expiry(spec: Spec, state: str, now: datetime) -> datetime | None:
    if state == FAILED and spec.catches_up:
        return None
    return now + (KEPT_FOR if spec.keep is None else spec.keep)


def stored(position: Position) -> str:
    return json.dumps(position._asdict(), default=datetime.isoformat)


def position_in(text: str) -> Position:
    values = json.loads(text)
    times = {name: values[name] and datetime.fromisoformat(values[name]) for name in ("scheduled_for", "due_at")}
    return Position(**values | times)
