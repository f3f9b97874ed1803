"""Keeps a record of each instant of a recurring row that failed or was skipped, since the row itself moves on."""

import functools
import json
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from sqlalchemy import Table, bindparam, or_, select, update

from deadpool.grouping import grouped
from deadpool.model.claim import Claim, Detour, Missed, Outcome, Position
from deadpool.model.intent import DONE, FAILED, SKIPPED
from deadpool.model.spec import Spec
from deadpool.rules.deadlines import LATE_REASONS
from deadpool.schedules.instants import shifted
from deadpool.store.db.transaction import Transaction
from deadpool.store.dialects.base import Dialect, Query
from deadpool.store.queues.attempt_history import id_as_text, stored_error
from deadpool.store.queues.lookup import key_of

if TYPE_CHECKING:
    from deadpool.store.queues.queue import Queue

KEPT_FOR = timedelta(days=30)
EARLY = "early"
"""The instant ended before its time, so a row that is moved back must not meet it again."""
PERFORMED = "performed"
"""The instant succeeded, but the row has not got past it, and must not perform it again."""
MARKERS = (EARLY, PERFORMED)
"""The states of the records that are never listed."""
MARKERS_KEPT_FOR = timedelta(days=400)


def row_key(queue: "Queue", id: object) -> str:
    """What names a row in its records."""
    return id_as_text(key_of(queue, id))


def describe(transaction: Transaction, queue: "Queue", claims: Sequence[Claim]) -> None:
    """Tell these claims of the pauses that their instants may have fallen in, of detours, and of markers."""
    tables, job = transaction.tables, queue.spec.name
    since = min(claim.scheduled_for for claim in claims)
    pauses = [(began, ended) for began, ended in transaction.execute(_pauses(tables.pauses), {"job": job, "at": since})]
    for claim in claims:
        claim.pauses = pauses
    by_key = {row_key(queue, claim.id): claim for claim in claims}
    steering = _retried_or_markers(tables.instants, transaction.dialect)
    found = transaction.execute(steering, {"job": job, "keys": list(by_key)})
    for key, records in grouped(found, lambda record: record.row_key).items():
        claim, retried = by_key[key], [each for each in records if each.returns_to]
        markers = {(each.scheduled_for, each.state) for each in records if each.state in MARKERS}
        claim.already_had = frozenset(instant for instant, _ in markers if instant >= claim.scheduled_for)
        claim.is_performed = (claim.scheduled_for, PERFORMED) in markers
        own = next((each for each in retried if each.scheduled_for == claim.scheduled_for), None)
        if own and not claim.is_untouched:
            waiting = ((each.scheduled_for, each.attempts) for each in retried if each.is_retried and each is not own)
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
    records = [
        of_stretch(queue, each.claim, each.missed)
        for each in outcomes
        if each.missed and not _had_ended_before(transaction, queue, each)
    ]
    for each in moving:
        if each.state in (FAILED, SKIPPED) and not each.is_missed:
            error = stored_error(transaction, queue, each)
            records.append(of_instant(queue, each.claim, each.state, each.reason, error, now))
    left_behind = [each.claim for each in outcomes if (each.moves_to or each.state == DONE) and not each.claim.detour]
    records += [marker(queue, claim, EARLY, now) for claim in left_behind if claim.scheduled_for > now]
    records += [marker(queue, each.claim, PERFORMED, now) for each in outcomes if _is_done_but_not_passed(each)]
    add(transaction, records)


def forget_markers(transaction: Transaction, queue: "Queue", claims: Sequence[Claim]) -> None:
    """These rows are new, so any markers under their ids are those of deleted rows."""
    instants, among = transaction.tables.instants, transaction.dialect.among
    c, keys = instants.c, [row_key(queue, claim.id) for claim in claims]
    markers = select(c.id).where(c.job == queue.spec.name, among(c.row_key, "keys"), c.state.in_(MARKERS))
    if ids := transaction.execute(markers, {"keys": keys}).scalars().all():
        transaction.dialect.delete_by_id(transaction.connection, instants, ids)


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


def marker(queue: "Queue", claim: Claim, state: str, now: datetime) -> dict[str, Any]:
    expires_at = shifted(max(claim.scheduled_for, now), MARKERS_KEPT_FOR)
    return of_instant(queue, claim, state, None, None, now) | {"expires_at": expires_at}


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


def _had_ended_before(transaction: Transaction, queue: "Queue", outcome: Outcome) -> bool:
    """Whether this is a retry of a row's last run, which has put the later instants on record already."""
    claim, c = outcome.claim, transaction.tables.instants.c
    if outcome.moves_to or claim.is_untouched:
        return False
    of_row = c.job == queue.spec.name, c.row_key == row_key(queue, claim.id)
    later = select(c.id).where(*of_row, c.scheduled_for > claim.scheduled_for, c.state != EARLY)
    return transaction.execute(later.limit(1)).first() is not None


def _is_done_but_not_passed(outcome: Outcome) -> bool:
    """Whether an instant has just succeeded that its row has not got past, and so may come to again."""
    claim = outcome.claim
    if claim.is_performed:
        return False
    if claim.detour and outcome.state == DONE:
        return claim.scheduled_for >= (claim.detour.returns_to.scheduled_for or claim.detour.returns_to.due_at)
    return outcome.is_performed and outcome.state == FAILED


@functools.cache
def _pauses(pauses: Table) -> Query:
    c = pauses.c
    ended_since = c.job == bindparam("job"), c.ended_at >= bindparam("at")
    return select(c.began_at, c.ended_at).where(*ended_since).order_by(c.ended_at)


@functools.cache
def _retried_or_markers(instants: Table, dialect: Dialect) -> Query:
    c = instants.c
    records = select(c.row_key, c.id, c.state, c.scheduled_for, c.attempts, c.is_retried, c.returns_to)
    of_rows = c.job == bindparam("job"), dialect.among(c.row_key, "keys")
    is_marker = or_(*(c.state == state for state in MARKERS))
    return records.where(*of_rows, c.returns_to.is_not(None) | is_marker).order_by(c.scheduled_for)
