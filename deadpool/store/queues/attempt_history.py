"""Writes the history of attempts, and keeps it in bounds."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from sqlalchemy import ColumnElement, Table, delete, func, select

from deadpool.grouping import grouped, in_slices
from deadpool.model.claim import Outcome, worker_id_of
from deadpool.rules import repeats
from deadpool.rules.repeats import StoredAttempt
from deadpool.store.db.transaction import Transaction

if TYPE_CHECKING:
    from deadpool.store.queues.queue import Queue

FULL_TRACEBACKS = 20
"""How many times in an hour one process stores a job's traceback from one place. The row itself has its latest."""


def times_of(attempts: Table) -> ColumnElement[int]:
    return func.coalesce(attempts.c.times, 1).label("times")


def id_as_text(id: object) -> str:
    """A row's id as our own tables store it."""
    return str(id)[:255]


def write(transaction: Transaction, queue: "Queue", outcomes: Sequence[Outcome], now: datetime) -> None:
    kept = [each for each in outcomes if each.error or (queue.keeps_history_of_successes and each.began is not None)]
    if not kept:
        return
    times: dict[Outcome, int] = {}
    for job, of_job in grouped(filter(_may_have_many_records, kept), lambda each: each.claim.job).items():
        times |= _make_room(transaction, job, of_job)
    rows = [_record(transaction, queue, each, now) | {"times": times.get(each, 1)} for each in kept]
    transaction.dialect.insert_many(transaction.connection, transaction.tables.attempts, rows)


def _may_have_many_records(outcome: Outcome) -> bool:
    """Each record has cost its row two versions, which spares most rows a look at their history."""
    return outcome.claim.version > 2 * (repeats.MOST_RECORDS if outcome.spent else repeats.SEPARATE_RECORDS)


def _make_room(transaction: Transaction, job: str, outcomes: list[Outcome]) -> dict[Outcome, int]:
    """Delete the records that these outcomes' records replace, and return how many attempts each stands for."""
    attempts = transaction.tables.attempts
    c, among = attempts.c, transaction.dialect.among
    query = select(c.row_key, c.id, c.attempt, c.state, c.reason, times_of(attempts)).where(
        c.job == job, among(c.row_key, "ids")
    )
    found = transaction.execute(query, {"ids": [id_as_text(each.claim.id) for each in outcomes]})
    by_row, times, to_delete = grouped(found, lambda row: row[0]), {}, []
    for each in outcomes:
        stored = sorted(StoredAttempt(*row[1:]) for row in by_row.get(id_as_text(each.claim.id), ()))
        ids, times[each] = repeats.make_room(stored, (each.claim.attempt, each.state, each.reason))
        to_delete += ids
    # A row that an older release has snoozed for months has more than one statement can name.
    for ids in in_slices(to_delete, 10_000):
        transaction.execute(delete(attempts).where(among(c.id, "ids")), {"ids": ids})
    return times


def stored_error(transaction: Transaction, queue: "Queue", outcome: Outcome) -> str | None:
    """The outcome's error, without its traceback if that has been stored often lately."""
    if outcome.error and outcome.spent:
        kind = outcome.claim.job, repeats.kind_of_error(outcome.error)
        if queue.database.stored_errors.count(kind, transaction.clock.monotonic()) > FULL_TRACEBACKS:
            return repeats.without_traceback(outcome.error)
    return outcome.error


def _record(transaction: Transaction, queue: "Queue", outcome: Outcome, now: datetime) -> dict[str, Any]:
    claim, error = outcome.claim, stored_error(transaction, queue, outcome)
    started_at = None if outcome.began is None else transaction.clock.time_at(outcome.began)
    return {
        "job": claim.job,
        "row_key": id_as_text(claim.id),
        "attempt": claim.attempt,
        "state": outcome.state,
        "reason": outcome.reason,
        "worker": worker_id_of(claim.token),
        "started_at": started_at,
        "finished_at": started_at + timedelta(seconds=outcome.duration) if started_at and outcome.duration else now,
        "error": error,
        "trace_id": outcome.trace_id,
        "expires_at": queue.history_kept_for and now + queue.history_kept_for,
    }
