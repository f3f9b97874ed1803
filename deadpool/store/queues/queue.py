"""One job's rows, and what a worker does to them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import Column, ColumnElement, Engine, Update, false, null

from deadpool.model.claim import Claim, ClaimCheck, Outcome
from deadpool.model.column_types import as_stored, is_plain
from deadpool.model.listing import RowFilter
from deadpool.model.records import Occurrence
from deadpool.model.spec import Spec
from deadpool.rules.allocation import Candidates, ClaimRequest, ClaimResult
from deadpool.rules.limits import Allowance, Demand
from deadpool.store.db.database import Database
from deadpool.store.db.session_classes import SessionClasses
from deadpool.store.db.transaction import Transaction
from deadpool.store.dialects.base import Query, Record
from deadpool.store.queues import claim, claim_checks, expiry, leases, outcomes
from deadpool.store.queues.grouped_updates import Group, update_groups
from deadpool.store.queues.holds import Holds
from deadpool.store.queues.session import RunSession, WaitingForConnection
from deadpool.store.queues.streams import StreamRows
from deadpool.store.queues.stretches import Conditions, Stretch
from deadpool.store.queues.table import BY_DUE_TIME_AND_ID, QueueTable, returning_claims
from deadpool.store.workers import Registered


class Queue(ABC):
    """One job's rows: occurrences in the ledger (`LedgerQueue`) or intents in the application's table (`IntentQueue`).

    Queues with the same `table` share their statements: any one of them can claim, record, renew or recover the rows
    of all. The algorithms are in `claim.py`, `outcomes.py` and `leases.py`, and ask the subclasses for what differs.
    """

    def __init__(self, database: Database, sessions: SessionClasses, spec: Spec, table: QueueTable, topic: int) -> None:
        self.database, self.session_classes, self.spec, self.table = database, sessions, spec, table
        self.topic = topic
        """The topic of the wake-ups that concern this job."""
        self.ids_are_unique = True
        """False once the table is found to have no constraint that keeps two rows from sharing an id."""
        self.is_locked = False
        """Whether the worker's last poll found the table locked."""
        self.idle_sessions: list[RunSession] = []
        self.streams: StreamRows | None = None
        self.holds = Holds(self)
        self.engine_for_groups: Engine | None = None
        """The engine of this job's sessions, if coordination's may write their changes in its place."""

    # What a worker does

    def claim(self, request: ClaimRequest) -> ClaimResult:
        """Take the due rows that the limits allow."""
        return claim.claim(self, request)

    def expire(self) -> tuple[list[Outcome], bool]:
        """Skip a batch of the rows that have not started by the job's deadline. Also says whether more may be left."""
        skipped = expiry.expire(self)
        return skipped, len(skipped) == expiry.EXPIRY_BATCH

    def expect(self, claims: Sequence[Claim]) -> None:
        """Note that these rows' attempts will start one by one, in this order, in this process."""
        self.engine_for_groups = self.session_classes.engine_like_coordinations(is_async=self.spec.is_async)

    def forget(self, claim: Claim) -> None:  # noqa: B027
        """Note that an expected attempt will not start."""

    def note_stop(self) -> None:  # noqa: B027
        """Let go of what is kept for the sake of further claims."""

    def session(self, claims: Sequence[Claim], waiting_for_connection: WaitingForConnection) -> RunSession:
        """The session for one attempt, which commits with the attempt's outcomes or not at all."""
        return RunSession.for_attempt(self, claims, waiting_for_connection)

    def record(self, ended: list[Outcome], *, again: bool) -> outcomes.RecordResult:
        """Write outcomes that have no session's work to commit with. Writing the same ones `again` is harmless."""
        return outcomes.record(self, ended, again=again)

    def check(self, claim: Claim) -> ClaimCheck:
        """Read how a claim stands, without locking its row. Raises `TableLocked` if that cannot be read for now."""
        (check,) = self.database.read_unless_locked(
            lambda each: claim_checks.check(each, self.table, [claim], lock=False)
        )
        return check

    def renew(self, claims: Sequence[Claim], lease: timedelta, errors: Mapping[Claim, str]) -> list[ClaimCheck]:
        """Extend the leases that can be, put `errors` on their rows, and say how each claim stands."""
        return leases.renew(self, claims, lease, errors)

    def recover(self, jobs: Sequence[str], decide: leases.Decide, worker_id: str, lease: timedelta) -> leases.Recovered:
        """Show `decide` these jobs' expired rows. Write the outcomes it gives, and take over the claims it gives."""
        return self.database.write(
            lambda transaction: leases.recover(transaction, self, jobs, decide, worker_id, lease)
        )

    @abstractmethod
    def prune(self, jobs: Sequence[str], keep: timedelta) -> bool:
        """Delete one batch of these jobs' rows that are past `keep`. Returns whether more is left."""

    # What the poll asks of a subclass

    polls_own_backlog = False
    """True unless the statement that reads the plans gives the job's backlog."""

    def before_poll(self, *, after_failure: bool) -> None:  # noqa: B027
        """Make the table fit to be polled."""

    # What the claim asks of a subclass

    share: Callable[[ClaimRequest, Allowance], dict[Demand, int]]
    choose: Callable[[ClaimRequest, Allowance, Candidates], list[list[Claim]]]
    tenant_column: Column[Any] | None = None
    is_scheduled_run: ColumnElement[bool] = false()
    """The condition that a row was made by the job's schedule."""
    is_asked_for_by_hand: ColumnElement[bool] = false()
    """The condition that a row was triggered or backfilled."""

    def stored_tenant(self, tenant: object) -> object:
        """A claim's tenant as the table's `split_by` gives it."""
        column = self.tenant_column
        if tenant is None or column is None or is_plain(column.type):
            return tenant
        return as_stored(column.type, tenant, self.database.application.dialect)

    @abstractmethod
    def split_value(self, demand: Demand) -> Any:
        """The value of the table's `split_by` column that a demand is for."""

    @abstractmethod
    def job_of(self, split_value: ColumnElement[Any] | None) -> ColumnElement[str]:
        """In a query for candidates with this `split_by`, the name of their job."""

    @abstractmethod
    def count_running(self, transaction: Transaction, specs: Sequence[Spec]) -> Mapping[str, int]:
        """For each of these jobs, the rows or batches that count against its `concurrency`."""

    @abstractmethod
    def to_claim(self, row: Record, token: str, now: datetime) -> Claim:
        """The claim that a row of the table's `claim_columns` shows."""

    def claims_made_by(self, mark: Update, values: dict[str, Any], request: ClaimRequest, now: datetime) -> list[Claim]:
        """Run an UPDATE that claims rows by itself, and return its claims in order."""
        statement = returning_claims(mark, self.table)
        rows = self.database.read(lambda transaction: transaction.execute(statement, values).all())
        return [self.to_claim(row, request.claim_token, now) for row in sorted(rows, key=BY_DUE_TIME_AND_ID)]

    def mark_running(
        self, transaction: Transaction, request: ClaimRequest, claims: list[Claim], groups: Sequence[Group]
    ) -> int:
        """Run the UPDATE that claims the rows which have been chosen, and return how many it matched."""
        return update_groups(transaction, self.table.mark_running_if_unchanged, self.table.id, groups)

    def claim_parameters(self, now: datetime) -> dict[str, Any]:
        """The parameters that the table's `extra_claim_values` need."""
        return {}

    @abstractmethod
    def must_wait(self, transaction: Transaction, candidates: list[Claim], known_heads: dict[Any, Any]) -> list[Claim]:
        """The candidates that another row keeps from being claimed: their duplicate, or one ahead in their stream."""

    def skip_unclaimed(
        self, transaction: Transaction, request: ClaimRequest, allowance: Allowance, claims: list[Claim]
    ) -> list[Outcome]:
        """Skip the duplicates of these claims' rows, and the rows that do not wait for a slot and have found none."""
        return []

    # What outcomes and leases ask of a subclass

    keeps_history_of_successes: bool
    history_kept_for: timedelta | None
    """How long the record of an attempt stays, unless it is deleted with its row."""
    claimed_at: ColumnElement[Any] | None
    """The column that says when a row was claimed, if there is one."""

    def values_for(self, reason: str | None) -> dict[str, Any]:
        """The table's further columns to set when a row's state changes. The reason is None if there is none."""
        return {}

    def among_jobs(self, jobs: Sequence[str]) -> list[ColumnElement[bool]]:
        """The conditions for the rows of these jobs, which all have this table."""
        return []

    def load(self, session: RunSession, claims: Sequence[Claim]) -> dict[Claim, Exception]:
        """Load these claims' rows, for the session to attach. Returns the errors of those that cannot be read."""
        return {}

    def unloaded(self, claims: Sequence[Claim]) -> list[Claim]:
        """Give the claims any rows that have been read ahead, and return those that still need `load`."""
        return []

    def reload_expired(self, session: RunSession, claims: Sequence[Claim]) -> None:  # noqa: B027
        """Read again the rows that a rollback has expired, which async code could not do by touching them."""

    def prepare_session(self, session: RunSession) -> None:  # noqa: B027
        """Add what this table's rows need to a new session."""

    # What requests ask of a subclass

    stage: ColumnElement[Any] = null()
    missed: ColumnElement[int]
    """How many instants a skipped row stands for."""
    failure_listed_at: ColumnElement[Any]
    """The time by which a failed row is listed."""
    lists_tenants_by_index = False
    """True once the table is found to have the optional index on each tenant's finished rows."""
    has_deadline_index = False
    """True once the table is found to have the optional index that holds both of a pending row's times."""

    @abstractmethod
    def registered_table(self, transaction: Transaction) -> Registered:
        """The schema and the table that deadpool_jobs gives for this job."""

    @abstractmethod
    def occurrence_query(self) -> Query:
        """A query for the columns that `to_occurrence` needs, the id first."""

    @abstractmethod
    def to_occurrence(self, row: Record) -> Occurrence:
        """The public record of one of this job's rows."""

    @abstractmethod
    def stretches(self, transaction: Transaction, wanted: RowFilter, of_tenant: Conditions) -> list[Stretch]:
        """The stretches that together have the rows in the wanted state. Their time is that of `listed_at`."""
