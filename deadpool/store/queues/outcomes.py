"""Writes outcomes, and the history of attempts, through the guard."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from sqlalchemy import ColumnElement, Update

from deadpool.grouping import grouped
from deadpool.model.claim import Claim, ClaimStatus, Outcome, worker_id_of
from deadpool.model.errors import ClaimLost
from deadpool.model.intent import CANCELLED, DONE, PENDING
from deadpool.store.db.errors import Busy
from deadpool.store.db.transaction import Transaction
from deadpool.store.queues import claim_checks
from deadpool.store.schema.tables import attempts

if TYPE_CHECKING:
    from deadpool.store.queues.queue import Queue


@dataclass(slots=True)
class RecordResult:
    """Which outcomes are in the database, which never will be, and which must wait for someone's lock."""

    written: list[Outcome] = field(default_factory=list)
    lost: list[Outcome] = field(default_factory=list)
    locked: list[Outcome] = field(default_factory=list)


def record(queue: "Queue", outcomes: list[Outcome], *, again: bool) -> RecordResult:
    if not again:
        # Nearly always every claim still holds and no row is locked, and one UPDATE does it.
        with suppress(ClaimLost, Busy):
            queue.database.write(lambda transaction: write(transaction, queue, outcomes), within=0)
            return RecordResult(written=outcomes)
    return queue.database.write(lambda transaction: _write_those_held(transaction, queue, outcomes))


def write(
    transaction: Transaction,
    queue: "Queue",
    outcomes: Sequence[Outcome],
    *,
    lease_ran_out: ColumnElement[bool] | None = None,
    count_deleted: Callable[[list[Claim]], int] = lambda claims: 0,
) -> None:
    """Write every outcome through the guard, or raise `ClaimLost`, on which the caller rolls back.

    For another worker's claims, `lease_ran_out` must hold too. `count_deleted` counts the rows that need no write.
    """
    now, guarded = transaction.clock.now(), queue.table.guarded_state_change
    statement = guarded if lease_ran_out is None else guarded.where(lease_ran_out)
    for group in grouped(outcomes, _shape).values():
        outcome, claim = group[0], group[0].claim
        # A cancel has raised the version once already. Only the outcome of that cancel may follow it.
        version = claim.version + 1 if outcome.state == CANCELLED else claim.version
        values = _values(outcome) | {"dp_ids": [each.claim.id for each in group]}
        values |= {"dp_version": version, "dp_token": claim.token}
        # A recovery clears job_worker, so that the worker that was taken for dead finds its claim LOST, not ENDED.
        values["job_worker"] = worker_id_of(claim.token) if lease_ran_out is None else None
        if outcome.state == PENDING:
            written = transaction.execute(statement, values | {"job_state": PENDING}).rowcount
        else:
            written = end_rows(transaction, queue, statement, values, outcome.row_state, outcome.reason, now)
        if written < len(group) and written + count_deleted([each.claim for each in group]) != len(group):
            raise ClaimLost
    _write_history(transaction, queue, outcomes, now)


def end_rows(
    transaction: Transaction,
    queue: "Queue",
    statement: Update,
    values: Mapping[str, Any],
    state: str,
    reason: str | None,
    now: datetime,
) -> int:
    """End the rows that an UPDATE matches, and return how many it did. Every write that ends a row comes here.

    The state is pending only for a recurring row, which has ended one instant and waits for its next.
    """
    ending = {"job_state": state, "job_finished_at": now, **queue.values_for(reason)}
    return transaction.execute(statement, {**values, **ending}).rowcount


def id_as_text(id: object) -> str:
    """A row's id as the history of attempts stores it."""
    return str(id)[:255]


def _shape(outcome: Outcome) -> tuple[Any, ...]:
    """What is equal for outcomes that pass the same guard and set the same values, and so can share an UPDATE."""
    guard = outcome.claim.version, outcome.claim.token
    if outcome.state == DONE and not outcome.recurs_at:
        return guard
    attempts_back_to = None if outcome.spent else outcome.claim.attempt
    times = outcome.due_at, outcome.recurs_at
    return *guard, outcome.state, outcome.reason, outcome.error, outcome.recoveries, attempts_back_to, *times


def _values(outcome: Outcome) -> dict[str, Any]:
    values: dict[str, Any] = {"job_lease_until": None}
    if outcome.spent:
        values["job_error"] = outcome.error
    else:
        values["job_attempts"] = outcome.claim.attempt - 1
    if outcome.due_at:
        values["job_due_at"] = outcome.due_at
    if outcome.recoveries is not None:
        values["job_recoveries"] = outcome.recoveries
    if outcome.recurs_at:
        values |= {"job_due_at": outcome.recurs_at, "job_scheduled_for": outcome.recurs_at}
        values |= {"job_attempts": 0, "job_recoveries": 0}
    return values


def _write_those_held(transaction: Transaction, queue: "Queue", outcomes: list[Outcome]) -> RecordResult:
    result, to_write = RecordResult(), []
    checks = claim_checks.check(transaction, queue.table, [each.claim for each in outcomes])
    for each, (status, state) in zip(outcomes, checks, strict=True):
        if status is ClaimStatus.VALID_AND_LOCKED:
            to_write.append(each)
        elif status is ClaimStatus.CANCELLED:
            to_write.append(replace(each, state=CANCELLED, reason=None, spent=True, due_at=None, recurs_at=None))
        elif status is ClaimStatus.VALID:
            result.locked.append(each)
        elif status is ClaimStatus.ENDED and state == each.row_state:
            result.written.append(each)
        else:
            result.lost.append(each)
    write(transaction, queue, to_write)
    result.written += to_write
    return result


def _write_history(transaction: Transaction, queue: "Queue", outcomes: Sequence[Outcome], now: datetime) -> None:
    rows = []
    for outcome in outcomes:
        if not (outcome.error or (queue.keeps_history_of_successes and outcome.began is not None)):
            continue
        claim, started_at = outcome.claim, None if outcome.began is None else transaction.clock.time_at(outcome.began)
        finished_at = started_at + timedelta(seconds=outcome.duration) if started_at and outcome.duration else now
        rows.append(
            {
                "job": claim.job,
                "row_key": id_as_text(claim.id),
                "attempt": claim.attempt,
                "state": outcome.state,
                "reason": outcome.reason,
                "worker": worker_id_of(claim.token),
                "started_at": started_at,
                "finished_at": finished_at,
                "error": outcome.error,
                "trace_id": outcome.trace_id,
                "expires_at": queue.history_kept_for and now + queue.history_kept_for,
            }
        )
    if rows:
        transaction.dialect.insert_many(transaction.connection, attempts, rows)
