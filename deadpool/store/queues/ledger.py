"""All that is special to occurrences, the rows of Deadpool's own ledger."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import Column, ColumnElement, Table, bindparam, case, func, select

from deadpool.model.claim import NOT_LOADED, Claim, Outcome
from deadpool.model.column_types import Clamped
from deadpool.model.intent import PENDING, RUNNING, SKIPPED, STATES
from deadpool.model.listing import RowFilter
from deadpool.model.policies import MOST_AT_ONCE
from deadpool.model.records import Occurrence
from deadpool.model.spec import Spec
from deadpool.model.text import from_json
from deadpool.rules import allocation, duplicates
from deadpool.rules.allocation import ClaimRequest
from deadpool.rules.duplicates import DUPLICATE
from deadpool.rules.limits import Allowance, Demand
from deadpool.rules.planning import NewOccurrence
from deadpool.schedules.instants import TICK
from deadpool.store.db.database import Database
from deadpool.store.db.session_classes import SessionClasses
from deadpool.store.db.transaction import Transaction
from deadpool.store.dialects import Dialect
from deadpool.store.dialects.base import Query, Record
from deadpool.store.queues import limits, outcomes, retention
from deadpool.store.queues.grouped_updates import update_groups
from deadpool.store.queues.queue import Queue
from deadpool.store.queues.session import RunSession
from deadpool.store.queues.stretches import MOST_EXAMINED, Conditions, Stretch
from deadpool.store.queues.table import QueueTable, in_state
from deadpool.store.wakeups import topic_of
from deadpool.store.workers import Registered

BYTES_IN_AN_INSERT = 2**20
LARGEST_READ_AHEAD = 16 * 1024
"""A payload or a checkpoint of more bytes than this is read when its attempt starts, and not by the claim."""


class LedgerQueue(Queue):
    """One job's occurrences. All such jobs share the ledger, so one claim can serve many of them."""

    share, choose = staticmethod(allocation.share_among_jobs), staticmethod(allocation.choose_by_priority_and_age)
    keeps_history_of_successes, history_kept_for = True, None

    def __init__(self, database: Database, sessions: SessionClasses, spec: Spec) -> None:
        super().__init__(
            database, sessions, spec, _table(database.dialect, database.tables.ledger), topic_of(spec.name)
        )
        c = self.table.c
        self.claimed_at, self.missed, self.is_scheduled_run = c.started_at, c.missed, c.origin == "schedule"
        self.is_asked_for_by_hand = c.origin.in_(["trigger", "backfill"])
        self.failure_listed_at = Clamped(c.job_scheduled_for)

    @staticmethod
    def insert(transaction: Transaction, occurrences: Sequence[NewOccurrence]) -> list[int]:
        """Add occurrences, and return their ids in order."""
        ledger, ids = transaction.tables.ledger, []
        for part in _in_parts(occurrences):
            ids += transaction.dialect.insert_with_ids(transaction.connection, ledger, list(map(_columns, part)))
        return ids

    def prune(self, jobs: Sequence[str], keep: timedelta) -> bool:
        return self.database.write(lambda transaction: retention.prune_ledger(transaction, self.table, jobs, keep))

    def split_value(self, demand: Demand) -> Any:
        return demand.spec.name

    def job_of(self, split_value: ColumnElement[Any] | None) -> ColumnElement[str]:
        assert split_value is not None
        return split_value

    def count_running(self, transaction: Transaction, specs: Sequence[Spec]) -> Mapping[str, int]:
        return limits.running_by_split(transaction, self.table)

    def to_claim(self, row: Record, token: str, now: datetime) -> Claim:
        id, version, attempts, recoveries, scheduled_for, due_at, job, *rest = row
        claim = Claim(job, id, version, token, attempts, recoveries, scheduled_for or due_at, now, due_at=due_at)
        claim.trigger, claim.payload, claim.checkpoint, claim.first_started_at, claim.trace_parent = rest[:5]
        claim.unique_key = rest[5]
        return claim

    def unloaded(self, claims: Sequence[Claim]) -> list[Claim]:
        return [claim for claim in claims if NOT_LOADED in (claim.payload, claim.checkpoint)]

    def load(self, session: RunSession, claims: Sequence[Claim]) -> dict[Claim, Exception]:
        (claim,), c = claims, self.table.c
        query = select(c.payload, c.checkpoint).where(c.id == claim.id)
        if (row := self.database.read(lambda transaction: transaction.execute(query).first())) is None:
            return {claim: LookupError("the row was deleted after it was claimed")}
        claim.payload, claim.checkpoint = row
        return {}

    def claim_parameters(self, now: datetime) -> dict[str, Any]:
        return {"dp_now": now}

    def must_wait(self, transaction: Transaction, candidates: list[Claim], known_heads: dict[Any, Any]) -> list[Claim]:
        return duplicates.repeated(candidates)

    def skip_unclaimed(
        self, transaction: Transaction, request: ClaimRequest, allowance: Allowance, claims: list[Claim]
    ) -> list[Outcome]:
        table, now, skipped = self.table, allowance.now, list[Outcome]()
        keys = [claim.unique_key for claim in claims if claim.unique_key]
        while keys and (rows := table.lock_first(transaction, _with_keys(table), MOST_AT_ONCE, {"dp_keys": keys})):
            skipped += self._skip(
                transaction, [Outcome(self.to_claim(row, "", now), SKIPPED, DUPLICATE) for row in rows], now
            )
        if skipped:
            self._spare_from_expiry(transaction, request, claims, {each.claim.unique_key for each in skipped})
        if jobs := [each.spec.name for each in request.demands if each.spec.skip_on_overlap]:
            rows = table.lock_first(transaction, _not_waiting(table), MOST_AT_ONCE, {"dp_jobs": jobs})
            overlaps = allocation.overlapping(request, allowance, (self.to_claim(row, "", now) for row in rows))
            skipped += self._skip(transaction, overlaps, now)
        return skipped

    def _spare_from_expiry(
        self, transaction: Transaction, request: ClaimRequest, claims: list[Claim], keys: set[str | None]
    ) -> None:
        """These keys' rows now stand for later submissions too. A row whose due time has been moved does not expire."""
        table, jobs = self.table, {each.spec.name for each in request.demands if each.spec.expires_after}
        spared = [each for each in claims if each.job in jobs and each.unique_key in keys and each.is_untouched]
        for claim in spared:
            claim.due_at = claim.scheduled_for - TICK
        groups = [{"dp_ids": [each.id], "job_due_at": each.due_at} for each in spared]
        update_groups(transaction, table.update_keeping_version.where(table.among_ids), table.id, groups)

    def _skip(self, transaction: Transaction, skipped: list[Outcome], now: datetime) -> list[Outcome]:
        if skipped:
            ending, ids = self.table.state_change_by_id, [each.claim.id for each in skipped]
            outcomes.end_rows(transaction, self, ending, [{"dp_ids": ids}], SKIPPED, skipped[0].reason, now)
        return skipped

    def values_for(self, reason: str | None) -> dict[str, Any]:
        return {"reason": reason, "impatient": False, "unique_key": None}

    def among_jobs(self, jobs: Sequence[str]) -> list[ColumnElement[bool]]:
        return [self.table.c.job.in_(jobs)]

    def registered_table(self, transaction: Transaction) -> Registered:
        return Registered()

    def occurrence_query(self) -> Query:
        times = {"job_due_at": self.table.due_at, "job_scheduled_for": self.table.scheduled_for}
        return select(*(times.get(column.name, column) for column in self.table.c))

    def to_occurrence(self, row: Record) -> Occurrence:
        zone = self.spec.zone
        return Occurrence(
            id=row.id,
            job=row.job,
            state=row.job_state,
            reason=row.reason,
            trigger=row.origin,
            scheduled_for=(row.job_scheduled_for or row.job_due_at).astimezone(zone),
            due_at=row.job_due_at,
            started_at=row.started_at,
            finished_at=row.job_finished_at if row.job_state != PENDING else None,
            attempt=row.job_attempts,
            error=row.job_error,
            payload=from_json(row.payload),
            missed=row.missed,
            missed_until=row.missed_until and row.missed_until.astimezone(zone),
            checkpoint=from_json(row.checkpoint),
        )

    def stretches(self, transaction: Transaction, wanted: RowFilter, of_tenant: Conditions) -> list[Stretch]:
        c, state = self.table.c, wanted.state
        ours, by_instant, by_state = (
            c.job == self.spec.name,
            "ix_deadpool_occurrences_instant",
            "ix_deadpool_occurrences_state",
        )
        if wanted.is_by_id:
            # Asked for the newest few with no hint, MySQL would rather walk the whole primary key backwards.
            return [
                Stretch(None, [ours, in_state(c, each)], index_name=by_state) for each in ([state] if state else STATES)
            ]
        if state is None:
            return [Stretch(c.job_scheduled_for, [ours], index_name=by_instant)]
        # No index has a state's rows by their instant. Few of them are sorted, and many are soon met among the rest.
        in_this_state = [ours, in_state(c, state)]
        # In an index's order, or PostgreSQL would scan the table for them.
        time = c.job_due_at if state == PENDING else c.job_finished_at
        some = select(time).where(*in_this_state)
        some = some if state == RUNNING else some.where(time.is_not(None)).order_by(time)
        if transaction.execute(some.offset(MOST_EXAMINED).limit(1)).first() is None:
            return [Stretch(c.job_scheduled_for, in_this_state, is_in_order=False, index_name=by_state)]
        # The state is hidden, or the planner might use its index.
        return [Stretch(c.job_scheduled_for, [ours], [func.lower(c.job_state) == state], index_name=by_instant)]


@functools.cache
def _table(dialect: Dialect, ledger: Table) -> QueueTable:
    def if_small(column: Column[str]) -> ColumnElement[str]:
        return case((dialect.byte_length(column) > LARGEST_READ_AHEAD, NOT_LOADED), else_=column).label(column.name)

    c = ledger.c
    now = bindparam("dp_now", type_=c.started_at.type)
    return QueueTable(
        dialect,
        ledger,
        c.id,
        split_by=c.job,
        scope=[c.job == bindparam("dp_job")],
        extra_claim_columns=[
            c.job,
            c.origin,
            if_small(c.payload),
            if_small(c.checkpoint),
            c.first_started_at,
            c.trace_parent,
            c.unique_key,
        ],
        extra_claim_values={
            "impatient": False,
            "unique_key": None,
            "started_at": now,
            "first_started_at": func.coalesce(c.first_started_at, now),
        },
    )


@functools.cache
def _not_waiting(table: QueueTable) -> Query:
    """The pending rows of `dp_jobs` that are skipped if they find no slot, oldest first."""
    c = table.c
    rows = select(*table.claim_columns).where(c.impatient, table.dialect.among(c.job, "dp_jobs"))
    return rows.order_by(c.job_due_at, c.id)


@functools.cache
def _with_keys(table: QueueTable) -> Query:
    # A row that a 0.1 worker has claimed keeps its key. The state is hidden, or the planner might use its index.
    c = table.c
    return select(*table.claim_columns).where(
        table.dialect.among(c.unique_key, "dp_keys"), func.lower(c.job_state) == PENDING
    )


def _in_parts(occurrences: Sequence[NewOccurrence]) -> Iterator[Sequence[NewOccurrence]]:
    """Parts that each fit in a statement, whatever the size of their payloads."""
    start = size = 0
    for end, occurrence in enumerate(occurrences, 1):
        size += 200 + len(occurrence.payload or "")
        if size >= BYTES_IN_AN_INSERT or end == len(occurrences):
            yield occurrences[start:end]
            start, size = end, 0


def _columns(occurrence: NewOccurrence) -> dict[str, Any]:
    """A new row's values. Every row names the same columns, so that many make one INSERT."""
    missed = occurrence.missed
    return {
        "job": occurrence.job,
        "origin": occurrence.trigger,
        "payload": occurrence.payload,
        "trace_parent": occurrence.trace_parent,
        "unique_key": occurrence.unique_key,
        "impatient": occurrence.skip_on_overlap,
        "job_scheduled_for": occurrence.scheduled_for,
        "job_due_at": occurrence.due_at or occurrence.scheduled_for,
        "job_state": SKIPPED if missed else PENDING,
        "missed": missed.instants if missed else 0,
        "missed_until": missed and missed.until,
        "reason": missed and missed.reason,
        "job_finished_at": missed and missed.noted_at,
        "job_error": missed and missed.note,
    }
