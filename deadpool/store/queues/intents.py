"""All that is special to intents, the rows of the application's own tables."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, cast

from sqlalchemy import (
    ColumnElement,
    Connection,
    Table,
    Update,
    bindparam,
    event,
    func,
    inspect,
    literal,
    literal_column,
    select,
    type_coerce,
)
from sqlalchemy.orm import Mapper

from deadpool.model.claim import Claim, Outcome
from deadpool.model.column_types import Clamped, IfReadable, as_it_is_stored, as_stored, is_plain
from deadpool.model.intent import (
    DONE,
    FAILED,
    PENDING,
    RUNNING,
    SKIPPED,
    STATES,
    id_column,
    job_columns,
    stage_column,
    stream_columns,
    tenant_column,
)
from deadpool.model.listing import RowFilter
from deadpool.model.policies import Stage
from deadpool.model.records import Occurrence
from deadpool.model.spec import Spec
from deadpool.rules import allocation
from deadpool.rules.allocation import ClaimRequest
from deadpool.rules.deadlines import EXPIRED_TEXT
from deadpool.rules.limits import Demand
from deadpool.rules.misfire import EXPIRED
from deadpool.rules.streams import PARKED_AT, PARKED_TIMES
from deadpool.store.db.database import Database
from deadpool.store.db.session_classes import SessionClasses
from deadpool.store.db.transaction import Transaction
from deadpool.store.dialects import Dialect
from deadpool.store.dialects.base import Query, Record
from deadpool.store.queues import first_instants, limits, outcomes, reruns, retention, tenants, versions
from deadpool.store.queues.grouped_updates import Group
from deadpool.store.queues.loading import Loader
from deadpool.store.queues.plain_models import PlainModel
from deadpool.store.queues.queue import Queue
from deadpool.store.queues.session import RunSession
from deadpool.store.queues.streams import StreamRows, unparked_due_time
from deadpool.store.queues.stretches import Conditions, Stretch
from deadpool.store.queues.table import QueueTable, in_state
from deadpool.store.schema.tables import Tables
from deadpool.store.wakeups import topic_of
from deadpool.store.workers import Registered


class IntentQueue(Queue):
    """One job's intents: all the rows of its table, or those at its stage."""

    share, choose = staticmethod(allocation.share_among_tenants), staticmethod(allocation.choose_in_turn)
    # An intent's last attempt can be read from its row, so millions of successes cost no second row each.
    keeps_history_of_successes, history_kept_for = False, timedelta(days=30)
    claimed_at, missed, polls_own_backlog = None, literal_column("0"), True

    def __init__(self, database: Database, sessions: SessionClasses, spec: Spec) -> None:
        self.mapper: Mapper[Any] = inspect(spec.model, raiseerr=True)
        table = _table(self.mapper, database.dialect, database.tables, spec.stage)
        super().__init__(database, sessions, spec, table, topic_of(table.name))
        self.tenant_column = tenant_column(self.mapper)
        self.stage_values: dict[str, Any] = {}
        """What puts a row at this job's stage."""
        if spec.stage and (column := stage_column(self.mapper)) is not None:
            self.stage, self.stage_values = column, {column.key: spec.stage.value}
        self.streams = StreamRows(self, stream_columns(self.mapper)) if spec.streams else None
        self.failure_listed_at = Clamped(func.coalesce(table.c.job_finished_at, table.c.job_due_at))
        self.loader = Loader(database, table, self.mapper)
        self._due_time_repair = database.dialect.due_time_repair(table.table, table.id, table.update_keeping_version)
        self._undeletable: retention.Undeletable = {}

    # What only intents have

    def due_tenants(self, after: Any) -> tenants.TenantPage:
        """The tenants with due rows among the next page of those that have pending ones."""
        return self.database.write(lambda transaction: tenants.next_page(transaction, self, after))

    def quotas(self, stored_tenants: list[Any], quota: Callable[..., object]) -> dict[Any, tenants.QuotaAnswer]:
        """Call the job's `quota` for each tenant, except for any whose rows have gone meanwhile."""
        return tenants.ask_quotas(self, stored_tenants, quota)

    def schedule_new_rows(self, since: datetime, decide: first_instants.Decide) -> list[Outcome]:
        """Give a batch of new rows, from those that fell due at `since`, the first instants that `decide` says."""
        return first_instants.schedule_new_rows(self, since, decide)

    def apply_reruns(self) -> None:
        reruns.apply_all(self)

    def move_to_stage(self, session: RunSession, claim: Claim, stage: object) -> None:
        """Through the row itself, so that its type, validators and listeners all see the change."""
        if inspect(claim.row).detached and not inspect(claim.row).was_deleted:
            session.orm.add(claim.row)
        setattr(claim.row, self.mapper.get_property_by_column(self.stage).key, stage)

    def move_new_rows(self, since: datetime, until: datetime, to: datetime) -> None:
        """For simulations: give another due time to the untouched rows that are due in this range."""
        c = self.table.c
        new = (in_state(c, PENDING), c.job_version == 0, c.job_due_at.between(since, until))

        def move(transaction: Transaction) -> None:
            # Looking first spares SQLite's write lock, which a job that is asleep may hold.
            if transaction.execute(select(self.table.id).where(*new).limit(1)).first():
                transaction.execute(self.table.update_keeping_version.where(*new).values(job_due_at=to))

        self.database.read(move)

    # What every queue has

    def expect(self, claims: Sequence[Claim]) -> None:
        # Rows that eagerly load a parent would share it, and an object can be in only one session. Nor could their
        # attempts join groups, since the next row would be loaded without what they add.
        if not self.loader.loads_eagerly():
            super().expect(claims)
            self.loader.expect(claims)

    def forget(self, claim: Claim) -> None:
        self.loader.forget(claim)

    def note_stop(self) -> None:
        self.loader.recent_objects.clear()

    def prune(self, jobs: Sequence[str], keep: timedelta) -> bool:
        return retention.prune_intents(self, keep, self._undeletable)

    def before_poll(self, *, after_failure: bool) -> None:
        if (repair := self._due_time_repair) is None:
            return
        if after_failure:
            repair.start_over()  # An UPDATE may have left a time that cannot be read.
        if self.database.read(lambda each: repair.is_needed(each.connection, each.clock.monotonic())):
            self.database.write(lambda each: repair.repair(each.connection, self._fail_for_its_due_time))

    def split_value(self, demand: Demand) -> Any:
        return demand.tenant

    def job_of(self, split_value: ColumnElement[Any] | None) -> ColumnElement[str]:
        return bindparam("dp_job", type_=self.database.tables.jobs.c.name.type)

    def count_running(self, transaction: Transaction, specs: Sequence[Spec]) -> Mapping[str, int]:
        return {
            self.spec.name: limits.count_claimed(transaction, self.table.table, self.spec.batched, *self.table.in_stage)
        }

    def to_claim(self, row: Record, token: str, now: datetime) -> Claim:
        id, version, attempts, recoveries, scheduled_for, due_at = row[:6]
        claim = Claim(self.spec.name, id, version, token, attempts, recoveries, scheduled_for or due_at, now)
        claim.due_at = due_at  # As a keyword argument, it would slow the call down by a third.
        if self.tenant_column is not None:
            claim.tenant = row[6]
        if self.streams:
            claim.stream = row.dp_stream
        return claim

    def claim_parameters(self, now: datetime) -> dict[str, Any]:
        return {"dp_now": now} if self.streams else {}

    def must_wait(self, transaction: Transaction, candidates: list[Claim], known_heads: dict[Any, Any]) -> list[Claim]:
        return self.streams.park_those_behind(transaction, candidates, known_heads) if self.streams else []

    def among_jobs(self, jobs: Sequence[str]) -> list[ColumnElement[bool]]:
        return list(self.table.in_stage)

    def claims_made_by(self, mark: Update, values: dict[str, Any], request: ClaimRequest, now: datetime) -> list[Claim]:
        loader, token = self.loader, request.claim_token
        if (model := self._model_to_load_with_claim(request)) is None:
            claims = super().claims_made_by(mark, values, request, now)
        else:
            claims = loader.load_with_claim(model, mark, values, lambda row: self.to_claim(row, token, now))
        if self.spec.batched:  # A claim that is not full may be the last for a long time, and so keeps nothing.
            is_full = len(claims) == request.rows
            loader.recent_objects.note_claim(len(claims) if is_full else 0, self.database.clock.monotonic())
        return claims

    def mark_running(
        self, transaction: Transaction, request: ClaimRequest, claims: list[Claim], groups: Sequence[Group]
    ) -> int:
        if len(groups) == 1 and self.loader.is_quick_to_read and (model := self._model_to_load_with_claim(request)):
            return self.loader.load_while_marking(transaction, model, groups[0], claims)
        return super().mark_running(transaction, request, claims, groups)

    def unloaded(self, claims: Sequence[Claim]) -> list[Claim]:
        return [] if not claims or self.loader.use_prefetched(claims) else list(claims)

    def load(self, session: RunSession, claims: Sequence[Claim]) -> dict[Claim, Exception]:
        return self.loader.load(claims, session.hold)

    def reload_expired(self, session: RunSession, claims: Sequence[Claim]) -> None:
        self.loader.fetch(
            session.orm, [claim for claim in claims if claim.row is not None and inspect(claim.row).expired]
        )

    def prepare_session(self, session: RunSession) -> None:
        if versions.is_kept_by_server(self.mapper):
            event.listen(session.orm, "before_flush", lambda *_: versions.catch_up(session, self.table))

    def registered_table(self, transaction: Transaction) -> Registered:
        table = Registered(transaction.connection.schema_for_object(self.table.table), self.table.name)
        if self.spec.stage is None:
            return table
        stored = as_stored(self.stage.type, self.spec.stage.value, transaction.connection.dialect)
        return table._replace(stage_column=self.stage.name, stage=str(getattr(stored, "value", stored))[:255])

    def occurrence_query(self) -> Query:
        times = {"job_due_at": self.table.due_at, "job_scheduled_for": self.table.scheduled_for}
        columns = (times.get(each.name, self.table.c[each.name]) for each in job_columns())
        stage = [_if_readable(self.stage).label("dp_stage")] if self.spec.stage else []
        return select(self.table.id.label("dp_id"), *columns, *self.table.extra_claim_columns, *stage)

    def to_occurrence(self, row: Record) -> Occurrence:
        return Occurrence(
            id=row[0],
            job=self.spec.name,
            state=row.job_state,
            reason=_reason_skipped(row) if row.job_state == SKIPPED else None,
            trigger="intent",
            scheduled_for=(row.job_scheduled_for or row.job_due_at).astimezone(self.spec.zone),
            due_at=(self.streams and row.job_due_at in PARKED_TIMES and row.job_scheduled_for) or row.job_due_at,
            started_at=None,
            finished_at=row.job_finished_at if row.job_state != PENDING else None,
            attempt=row.job_attempts,
            error=row.job_error,
            payload=None,
            missed=0,
            missed_until=None,
            tenant=None if self.tenant_column is None else row.dp_tenant,
            stage=row.dp_stage if self.spec.stage else None,
        )

    def stretches(self, transaction: Transaction, wanted: RowFilter, of_tenant: Conditions) -> list[Stretch]:
        states = [wanted.state] if wanted.state else STATES
        return [each for state in states for each in self._stretches_in(state, of_tenant)]

    def _model_to_load_with_claim(self, request: ClaimRequest) -> PlainModel | None:
        if self.spec.isolation == "process" or not request.may_load_rows:
            return None
        return self.loader.model_to_load_with_claim(request, is_batch=self.spec.batched)

    def _stretches_in(self, state: str, of_tenant: Conditions) -> list[Stretch]:
        c, in_stage = self.table.c, self.table.in_stage
        ours = [in_state(c, state), *in_stage]
        if state == RUNNING:
            return [Stretch(c.job_due_at, ours, of_tenant, is_in_order=False)]
        if state == PENDING:
            if of_tenant:
                ours = [*(self.table.dialect.pending_on_tenant_index(c.job_state) or ours[:1]), *in_stage, *of_tenant]
            if not self.streams:
                return [Stretch(c.job_due_at, ours)]
            own_time = func.coalesce(c.job_scheduled_for, c.job_due_at)
            return [
                Stretch(c.job_due_at, ours, ends_before=PARKED_AT),
                Stretch(own_time, [*ours, c.job_due_at.between(*PARKED_TIMES)], is_in_order=False),
                Stretch(c.job_due_at, [*ours, c.job_due_at > max(PARKED_TIMES)], is_in_order=False),
            ]
        indexed, sifted = ([*ours, *of_tenant], ()) if self.lists_tenants_by_index else (ours, of_tenant)
        # A row has no finishing time if it was adopted, if plain SQL ended it, or if its cancel is under way.
        untimed = [*indexed, c.job_finished_at.is_(None)]
        return [
            Stretch(c.job_finished_at, indexed, sifted),
            Stretch(None if state == DONE else c.job_due_at, untimed, sifted, is_in_order=False),
        ]

    def _fail_for_its_due_time(self, connection: Connection, id: Any, error: str) -> None:
        transaction, table = self.database.on(connection), self.table
        now = transaction.read_clock()
        values = {"dp_ids": [id], "job_error": error, "job_due_at": now}
        outcomes.end_rows(transaction, self, table.state_change_by_id, [values], FAILED, "error", now)


def _if_readable(column: ColumnElement[Any]) -> ColumnElement[Any]:
    return column if is_plain(column.type) else type_coerce(column, IfReadable(column.type))


def _reason_skipped(row: Record) -> str | None:
    """An intent has no column for it."""
    if (row.job_error or "").startswith(EXPIRED_TEXT):
        return EXPIRED
    return "declined" if row.job_attempts else None


@functools.cache
def _table(mapper: Mapper[Any], dialect: Dialect, tables: Tables, stage: Stage | None) -> QueueTable:
    """There is one for each `tables` too, since the statements that it keeps look in deadpool_jobs."""
    split_by, extra = None, []
    if (tenant := tenant_column(mapper)) is not None:
        split_by, extra = as_it_is_stored(tenant), [_if_readable(tenant).label("dp_tenant")]
    extra += [as_it_is_stored(column).label("dp_stream") for column in stream_columns(mapper)[:1]]
    in_stage = []
    if stage and (column := stage_column(mapper)) is not None:
        in_stage = list(map(operator.eq, dialect.exactly(column), dialect.exactly(literal(stage.value, column.type))))
    table = cast(Table, mapper.local_table)
    return QueueTable(
        dialect,
        table,
        id_column(mapper),
        split_by=split_by,
        in_stage=in_stage,
        extra_claim_columns=extra,
        extra_claim_values={"job_due_at": unparked_due_time(table.c)} if stream_columns(mapper) else None,
    )
