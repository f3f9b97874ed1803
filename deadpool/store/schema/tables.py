"""Deadpool's own tables. A revision only adds tables and nullable columns, and gives its number in their `info`."""

import functools
from typing import Any

from sqlalchemy import BigInteger, Boolean, Column, Index, Integer, MetaData, String, Table, false, text

from deadpool.model.column_types import any_text, exact_text, instant
from deadpool.model.intent import JobIndex, job_columns
from deadpool.model.policies import LONGEST_NAME

FORMAT = 1
"""A release refuses a higher format than its own, so this rises only if older releases could do harm."""
REVISION = 2
"""Rises with each release that adds something. Older releases carry on beside it."""
_NAME = exact_text(LONGEST_NAME)
_SERIAL = BigInteger().with_variant(Integer, "sqlite")


class Tables:
    """The tables in one schema. With None their names are bare, and the connection says where they are."""

    def __init__(self, schema: str | None) -> None:
        self.schema, self.metadata = schema, MetaData(schema=schema)

        def table(name: str, *parts: Any, **options: Any) -> Table:
            options |= {"mysql_charset": "utf8mb4", "mariadb_charset": "utf8mb4"}
            return Table(f"deadpool_{name}", self.metadata, *parts, **options)

        self.formats = table("format", Column("version", Integer, primary_key=True, autoincrement=False))
        self.revisions = table(
            "revision", Column("number", Integer, primary_key=True, autoincrement=False), info={"revision": 2}
        )

        self.jobs = table(
            "jobs",
            Column("name", _NAME, primary_key=True),
            Column("version", BigInteger, nullable=False, server_default=text("0")),
            Column("paused", Boolean, nullable=False, server_default=false()),
            # While the job is paused, this is when the pause began.
            Column("resumed_at", instant()),
            # The plan: every instant up to planned_to is in the ledger, and next_at is the one after it.
            Column("schedule", any_text()),
            Column("first_seen_at", instant()),
            Column("planned_to", instant()),
            Column("next_at", instant()),
            Column("backfilled_to", instant()),
            # What lets a worker count this job against a shared limit without knowing its class.
            Column("limit_key", _NAME),
            Column("table_schema", exact_text(128)),
            Column("table_name", exact_text(128)),
            Column("batched", Boolean, nullable=False, server_default=false()),
            # Intent rows cannot tell this once they have recurred or been deleted.
            Column("last_success_at", instant()),
            # For a job with a stage: the name of that column, and its value as text.
            Column("stage_column", exact_text(128), info={"revision": 2}),
            Column("stage", exact_text(255), info={"revision": 2}),
        )

        self.ledger = table(
            "occurrences",
            Column("id", _SERIAL, primary_key=True),
            Column("job", _NAME, nullable=False),
            Column("origin", String(16), nullable=False),  # The trigger.
            Column("reason", String(16)),
            Column("payload", any_text()),
            Column("checkpoint", any_text()),
            Column("missed", BigInteger, nullable=False, server_default=text("0")),
            Column("missed_until", instant()),
            # `skip_on_overlap`: true while the row is pending, new, and to be skipped if it finds no slot.
            Column("impatient", Boolean, nullable=False, server_default=false()),
            Column("first_started_at", instant()),
            Column("started_at", instant()),
            *job_columns(),
            Column("trace_parent", String(55), info={"revision": 2}),  # The span that submitted it, in W3C's form.
            Column("unique_key", String(32), info={"revision": 2}),  # Only until the row is claimed or changed.
            Index(
                "ix_deadpool_occurrences_unique",
                "unique_key",
                postgresql_where=text("unique_key IS NOT NULL"),
                sqlite_where=text("unique_key IS NOT NULL"),
                info={"revision": 2},
            ),
            Index("ix_deadpool_occurrences_state", "job", "job_state", "id"),
            Index("ix_deadpool_occurrences_instant", "job", "job_scheduled_for"),
            # Ids are part of idempotency keys, so a deleted row's id must never come back.
            sqlite_autoincrement=True,
        )
        for index in (
            JobIndex("ix_deadpool_occurrences_due", ("job_state", "job", "job_due_at"), "job_state = 'pending'"),
            JobIndex(
                "ix_deadpool_occurrences_held",
                ("job_state", "job_finished_at"),
                "job_state IN ('running', 'cancelled')",
            ),
            JobIndex(
                "ix_deadpool_occurrences_ended", ("job", "job_state", "job_finished_at"), "job_finished_at IS NOT NULL"
            ),
            JobIndex("ix_deadpool_occurrences_impatient", ("impatient",), "impatient"),
        ):
            index.add_to(self.ledger)

        self.attempts = table(
            "attempts",
            Column("id", _SERIAL, primary_key=True),
            Column("job", _NAME, nullable=False),
            Column("row_key", exact_text(255), nullable=False),
            Column("attempt", Integer, nullable=False),
            Column("state", String(16), nullable=False),
            Column("reason", String(16)),
            Column("worker", String(100)),
            Column("started_at", instant()),
            Column("finished_at", instant(), nullable=False),
            Column("error", any_text()),
            Column("trace_id", String(32)),
            # Set for intents. A ledger row's attempts are deleted with it.
            Column("expires_at", instant()),
            Column(
                "times", Integer, info={"revision": 2}
            ),  # How many like attempts the record stands for. NULL is one.
            Index("ix_deadpool_attempts_row", "job", "row_key"),
            Index("ix_deadpool_attempts_expiry", "expires_at", postgresql_where=text("expires_at IS NOT NULL")),
        )

        # Rows that exist to be locked: one for each limited job, and one for each shared key.
        self.limits = table("limits", Column("name", exact_text(LONGEST_NAME + 4), primary_key=True))

        # Counts of claims under a rate. `tenant` holds the rate key.
        self.rate_buckets = table(
            "claims",
            Column("job", _NAME, primary_key=True),
            Column("tenant", exact_text(64), primary_key=True),
            Column("bucket", BigInteger, primary_key=True, autoincrement=False),
            Column("claimed", Integer, nullable=False),
            Column("claimed_at", instant(), nullable=False),
            Column("expires_at", instant(), nullable=False),
        )

        self.workers = table(
            "workers",
            Column("id", exact_text(100), primary_key=True),
            Column("jobs", any_text(), nullable=False),
            Column("problems", any_text(), nullable=False),
            Column("started_at", instant(), nullable=False),
            Column("expires_at", instant(), nullable=False),
            Column("warnings", any_text(), info={"revision": 2}),
            Column("release", String(64), info={"revision": 2}),
        )

        # How many attempts succeeded and failed. `bucket` numbers the five minutes in which they ended.
        self.throughput = table(
            "throughput",
            Column("job", _NAME, primary_key=True),
            Column("bucket", BigInteger, primary_key=True, autoincrement=False),
            Column("done", BigInteger, nullable=False),
            Column("failed", BigInteger, nullable=False),
            Column("expires_at", instant(), nullable=False),
            info={"revision": 2},
        )

        # The instants of recurring rows that failed, were skipped or must not come again. A stretch is one record.
        self.instants = table(
            "instants",
            Column("id", _SERIAL, primary_key=True),
            Column("job", _NAME, nullable=False),
            Column("row_key", exact_text(255), nullable=False),
            Column("tenant_key", exact_text(255)),
            Column("state", String(16), nullable=False),
            Column("reason", String(16)),
            Column("scheduled_for", instant(), nullable=False),
            Column("missed", BigInteger, nullable=False),
            Column("missed_until", instant()),
            Column("attempts", Integer, nullable=False),
            Column("error", any_text()),
            Column("finished_at", instant(), nullable=False),
            # `scheduled_for` again, while it counts against a deadline: until a later instant of the row succeeds.
            Column("late_from", instant()),
            # While it is retried, its row stands for it. Afterwards the row goes to this position, which is JSON.
            Column("is_retried", Boolean, nullable=False),
            Column("returns_to", any_text()),
            Column("expires_at", instant()),
            Index("ix_deadpool_instants_row", "job", "row_key", "scheduled_for"),
            Index("ix_deadpool_instants_state", "job", "state", "finished_at"),
            Index("ix_deadpool_instants_late", "job", "late_from"),
            Index("ix_deadpool_instants_expiry", "expires_at"),
            sqlite_autoincrement=True,
            info={"revision": 2},
        )

        # The pauses that have ended, of jobs with recurring rows.
        self.pauses = table(
            "pauses",
            Column("job", _NAME, primary_key=True),
            Column("ended_at", instant(), primary_key=True),
            Column("began_at", instant(), nullable=False),
            Column("expires_at", instant(), nullable=False),
            info={"revision": 2},
        )

        # Tenants whose rows of a job must wait. `tenant` is JSON, and a hold with no end has no `expires_at`.
        self.holds = table(
            "holds",
            Column("job", _NAME, primary_key=True),
            Column("tenant_key", exact_text(64), primary_key=True),
            Column("tenant", any_text(), nullable=False),
            Column("expires_at", instant()),
            info={"revision": 2},
        )

        # What is asked of a row that cannot be changed at once: to cancel it while it is locked, or to run it again.
        self.requests = table(
            "requests",
            Column("id", _SERIAL, primary_key=True),
            Column("job", _NAME, nullable=False),
            Column("kind", String(16), nullable=False),
            Column("row_key", exact_text(255), nullable=False),
            Column("claim_token", String(100)),
            Column("expires_at", instant()),
            Index("ix_deadpool_requests_job", "job", "kind"),
            # A worker deletes by id what it has read earlier, so a new request must never get an applied one's id.
            sqlite_autoincrement=True,
            info={"revision": 2},
        )


@functools.cache
def tables_in(schema: str | None) -> Tables:
    """One object for each schema, so that the statements on its tables are built once."""
    return Tables(schema)


TABLE_NAMES = frozenset(tables_in(None).metadata.tables)
