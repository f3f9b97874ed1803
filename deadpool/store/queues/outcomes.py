"""Writes outcomes through the guard."""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import TYPE_CHECKING, Any

from sqlalchemy import ColumnElement, Update

from deadpool.grouping import grouped
from deadpool.model.claim import Claim, ClaimStatus, Outcome, Position, worker_id_of
from deadpool.model.errors import ClaimLost
from deadpool.model.intent import CANCELLED, DONE, PENDING
from deadpool.store.db.errors import Busy
from deadpool.store.db.transaction import Transaction
from deadpool.store.queues import added_rows, attempt_history, claim_checks, instant_records
from deadpool.store.queues.changes import Assignments
from deadpool.store.queues.grouped_updates import Group, exactly, update_groups
from deadpool.store.wakeups import Wakeups

if TYPE_CHECKING:
    from deadpool.store.queues.queue import Queue


@dataclass(slots=True)
class RecordResult:
    """Which outcomes are in the database, which never will be, and which must wait for someone's lock."""

    written: list[Outcome] = field(default_factory=list)
    lost: list[Outcome] = field(default_factory=list)
    locked: list[Outcome] = field(default_factory=list)


def record(queue: "Queue", outcomes: list[Outcome], *, again: bool) -> RecordResult:
    database, result = queue.database, None
    if not again:
        # Nearly always every claim still holds and no row is locked, and one UPDATE does it.
        with suppress(ClaimLost, Busy):
            database.write(lambda transaction: write(transaction, queue, outcomes), within=0)
            result = RecordResult(written=outcomes)
    if result is None:
        # A lock that one outcome's changes wait for must not hold up the others. With one writer, all wait anyway.
        within = 0 if any(each.changes for each in outcomes) and not database.dialect.has_one_writer else None
        result = database.write(lambda transaction: _write_those_held(transaction, queue, outcomes), within=within)
    for topic in topics(queue, result.written):
        Wakeups(database).send(topic)
    return result


def topics(queue: "Queue", outcomes: Sequence[Outcome]) -> set[int]:
    """The topics on which these outcomes make work for other jobs: by adding intents, or by moving to a stage."""
    has_moved_on = queue.spec.stage and any(each.moves_to for each in outcomes)
    return added_rows.topics(outcomes) | ({queue.topic} if has_moved_on else set())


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
    added_before, added_after = added_rows.split(outcomes)
    added_rows.write(transaction, added_before)
    alike = grouped(outcomes, _shape).values()
    for (ends_row, state, reason, edited, _), groups in grouped(alike, lambda group: _kind_of_update(group[0])).items():
        parameters = [_parameters(group, is_recovery=lease_ran_out is not None) for group in groups]
        update = _also_setting(statement, edited) if edited else statement
        if ends_row:
            written = end_rows(transaction, queue, update, parameters, state, reason, now)
        else:
            written = update_groups(transaction, update, queue.table.id, parameters)
        claims = [each.claim for group in groups for each in group]
        if written < len(claims) and written + count_deleted(claims) != len(claims):
            raise ClaimLost
    added_rows.write(transaction, added_after)
    attempt_history.write(transaction, queue, outcomes, now)
    if queue.tenant_column is not None:
        queue.holds.add_for(transaction, outcomes)
    if queue.spec.recurrence:
        instant_records.write(transaction, queue, outcomes, now)


def end_rows(
    transaction: Transaction,
    queue: "Queue",
    statement: Update,
    groups: Sequence[Group],
    state: str,
    reason: str | None,
    now: datetime,
) -> int:
    """End the rows that an UPDATE matches, and return how many it did. Every write that ends a row comes here.

    The state is pending only for a recurring row, which has ended one instant and waits for its next.
    """
    ending = {"job_state": state, "job_finished_at": now, **queue.values_for(reason)}
    return update_groups(transaction, statement, queue.table.id, [{**group, **ending} for group in groups])


def _kind_of_update(outcome: Outcome) -> tuple[bool, str, str | None, Assignments | None, tuple[type, ...]]:
    """Whether the outcome ends its row, with which state and reason, and which columns the job has edited.

    Last come the types of their values, since a CASE would convert a Decimal that shares it with a float.
    """
    own = outcome.changes and outcome.changes.own
    edited, types = (own.columns, tuple(map(type, own.values))) if own else (None, ())
    if outcome.state == PENDING:
        return False, PENDING, None, edited, types
    return True, outcome.row_state, outcome.reason, edited, types


@functools.lru_cache
def _also_setting(update: Update, edited: Assignments) -> Update:
    return update.values(edited.values)


def _parameters(alike: list[Outcome], *, is_recovery: bool) -> Group:
    outcome, claim = alike[0], alike[0].claim
    return _values(outcome) | {
        "dp_ids": [each.claim.id for each in alike],
        # A cancel has raised the version once already. Only the outcome of that cancel may follow it.
        "dp_version": claim.version + 1 if outcome.state == CANCELLED and claim.cancelled else claim.version,
        "dp_token": claim.token,
        "job_state": outcome.row_state,
        # A recovery clears job_worker, so that the worker that was taken for dead finds its claim LOST, not ENDED.
        "job_worker": None if is_recovery else worker_id_of(claim.token),
    }


def _shape(outcome: Outcome) -> tuple[Any, ...]:
    """What is equal for outcomes that pass the same guard and set the same values, and so can share an UPDATE."""
    guard: tuple[Any, ...] = outcome.claim.version, outcome.claim.token
    if own := outcome.changes and outcome.changes.own:
        guard += (own.columns, *map(exactly, own.values))
    if outcome.state == DONE and not outcome.moves_to:
        return guard
    attempts_back_to = None if outcome.spent else outcome.claim.attempt
    guard += (outcome.claim.cancelled,)
    times = outcome.due_at, outcome.moves_to
    return *guard, outcome.state, outcome.reason, outcome.error, outcome.recoveries, attempts_back_to, *times


def _values(outcome: Outcome) -> dict[str, Any]:
    values: dict[str, Any] = {"job_lease_until": None}
    if own := outcome.changes and outcome.changes.own:
        values.update(zip(own.columns.parameters, own.values, strict=True))
    if outcome.spent:
        values["job_error"] = outcome.error
    else:
        values["job_attempts"] = outcome.claim.attempt - 1
    if outcome.due_at:
        values["job_due_at"] = outcome.due_at
    if outcome.recoveries is not None:
        values["job_recoveries"] = outcome.recoveries
    return values | columns_of(outcome.moves_to) if outcome.moves_to else values


def columns_of(position: Position) -> dict[str, Any]:
    values = {"job_scheduled_for": position.scheduled_for, "job_due_at": position.due_at}
    counts = {"job_attempts": position.attempts, "job_recoveries": position.recoveries}
    return values | counts | ({} if position.state == PENDING else {"job_error": position.error})


def _write_those_held(transaction: Transaction, queue: "Queue", outcomes: list[Outcome]) -> RecordResult:
    result, to_write = RecordResult(), []
    checks = claim_checks.check(transaction, queue.table, [each.claim for each in outcomes])
    for each, (status, state) in zip(outcomes, checks, strict=True):
        if status is ClaimStatus.VALID_AND_LOCKED:
            to_write.append(each)
        elif status is ClaimStatus.CANCELLED:
            each.claim.cancelled = True
            cancelled = replace(each, state=CANCELLED, reason=None, is_logged=False, spent=True, holds_tenant=False)
            to_write.append(replace(cancelled, due_at=None, moves_to=None, missed=None, changes=None))
        elif status is ClaimStatus.VALID:
            result.locked.append(each)
        elif status is ClaimStatus.ENDED and state == each.row_state:
            result.written.append(each)
        else:
            result.lost.append(each)
    write(transaction, queue, to_write)
    result.written += to_write
    return result
