"""Writing how an attempt ended."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import ColumnElement
from sqlalchemy.exc import DBAPIError

from deadpool.model.intent import CANCELLED, DONE, PENDING
from deadpool.store import tables
from deadpool.store.clock import Clock
from deadpool.store.database import Database
from deadpool.store.grouping import grouped
from deadpool.store.link import Link
from deadpool.store.queue import Claim, Queue, signer
from deadpool.store.standing import Standing, standings

INTENT_ERRORS_KEPT = timedelta(days=30)


class ClaimLost(Exception):
    """The guard refused a write: the row has been cancelled, recovered or deleted."""


@dataclass(slots=True, eq=False)
class Outcome:
    """What becomes of a claimed row."""

    claim: Claim
    state: str
    reason: str | None = None
    error: str | None = None
    due_at: datetime | None = None
    spent: bool = True
    """Whether the attempt counts."""
    recoveries: int | None = None
    recurs_at: datetime | None = None
    """The next instant of the row's own schedule, for which it starts afresh."""
    began: float | None = None
    """When the attempt started, on the monotonic clock."""
    duration: float | None = None
    trace_id: str | None = None
    exception: BaseException | None = None

    @property
    def row_state(self) -> str:
        return PENDING if self.recurs_at else self.state


@dataclass(slots=True)
class Receipt:
    """Which outcomes are in the database, which never will be, and which must wait for someone's lock."""

    written: list[Outcome] = field(default_factory=list)
    lost: list[Outcome] = field(default_factory=list)
    locked: list[Outcome] = field(default_factory=list)


def record(database: Database, queue: Queue, outcomes: list[Outcome], *, again: bool) -> Receipt:
    """Write a group of outcomes. Calling it `again` with the same ones is harmless."""
    try:
        # Nearly always every row is still ours and unlocked, and one UPDATE does it.
        if not again:
            database.write(lambda link: write(link, queue, outcomes), within=0)
            return Receipt(written=outcomes)
    except (ClaimLost, DBAPIError) as error:
        if not isinstance(error, ClaimLost) and not database.is_contention(error):
            raise
    return database.write(lambda link: _write_those_held(link, queue, outcomes))


def write(
    link: Link,
    queue: Queue,
    outcomes: Sequence[Outcome],
    *,
    expired: ColumnElement[bool] | None = None,
    deleted: Callable[[list[Claim]], int] = lambda claims: 0,
) -> None:
    """Write every outcome through the guard, or raise `ClaimLost`.

    For another worker's claims, `expired` must hold too. `deleted` counts the rows that need no write.
    """
    now = link.clock.now()
    change = queue.guarded_change if expired is None else queue.guarded_change.where(expired)
    for (version, worker, *_), group in grouped(outcomes, _shape).items():
        # Only the outcome of a cancel may follow the cancel's own change of version.
        guard = {"dp_version": version + (group[0].state == CANCELLED), "dp_worker": worker}
        values = _values(queue, group[0], now) | guard | {"dp_keys": [each.claim.key for each in group]}
        # With its name off the row, a worker that was taken for dead cannot mistake this write for one of its own.
        values["job_worker"] = signer(worker) if expired is None else None
        refused = len(group) - link.execute(change, values).rowcount
        if refused and refused != deleted([each.claim for each in group]):
            raise ClaimLost
    # An intent's last attempt can be read from its row, so millions of successes cost no second row each.
    told = [each for each in outcomes if each.error or (queue.model is None and each.began is not None)]
    if told:
        link.insert_many(tables.attempts, [_history(queue, each, link.clock, now) for each in told])


def row_key(key: object) -> str:
    return str(key)[:255]


def _shape(each: Outcome) -> tuple[Any, ...]:
    """Equal for outcomes that pass the same guard and set the same values."""
    owner = each.claim.version, each.claim.worker
    if each.state == DONE and not each.recurs_at:
        return owner
    attempts = None if each.spent else each.claim.attempt
    return *owner, each.state, each.reason, each.error, each.due_at, each.recoveries, each.recurs_at, attempts


def _write_those_held(link: Link, queue: Queue, outcomes: list[Outcome]) -> Receipt:
    receipt, due = Receipt(), []
    found = standings(link, queue, [each.claim for each in outcomes])
    for each, (standing, state) in zip(outcomes, found, strict=True):
        if standing is Standing.HELD:
            due.append(each)
        elif standing is Standing.CANCELLED:
            due.append(replace(each, state=CANCELLED, reason=None, spent=True, due_at=None, recurs_at=None))
        elif standing is Standing.LOCKED:
            receipt.locked.append(each)
        else:
            (receipt.written if standing is Standing.ENDED and state == each.row_state else receipt.lost).append(each)
    write(link, queue, due)
    receipt.written += due
    return receipt


def _values(queue: Queue, outcome: Outcome, now: datetime) -> dict[str, Any]:
    values: dict[str, Any] = {"job_state": outcome.row_state, "job_lease_until": None}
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
    if outcome.state != PENDING:
        values["job_finished_at"] = now
        if queue.model is None:
            values["reason"] = outcome.reason
    return values


def _history(queue: Queue, outcome: Outcome, clock: Clock, now: datetime) -> dict[str, Any]:
    claim, started_at = outcome.claim, None if outcome.began is None else clock.time_at(outcome.began)
    return {
        "job": claim.job,
        "row_key": row_key(claim.key),
        "attempt": claim.attempt,
        "state": outcome.state,
        "reason": outcome.reason,
        "worker": signer(claim.worker),
        "started_at": started_at,
        "finished_at": started_at + timedelta(seconds=outcome.duration) if started_at and outcome.duration else now,
        "error": outcome.error,
        "trace_id": outcome.trace_id,
        "expires_at": now + INTENT_ERRORS_KEPT if queue.model else None,
    }
