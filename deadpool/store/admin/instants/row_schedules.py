"""Asks a job's `recurrence` about rows. That is the application's code, so it is done outside any transaction."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sqlalchemy import select

from deadpool.model.column_types import EARLIEST
from deadpool.rules.intent_times import INVALID_SCHEDULE, RowSchedule, own_schedule
from deadpool.store.dialects.base import Record
from deadpool.store.queues import first_instants
from deadpool.store.queues.lookup import RowId, find
from deadpool.store.queues.queue import Queue


def of_row(queue: Queue, id: RowId) -> RowSchedule:
    row = queue.database.read(lambda transaction: find(transaction, queue, select(*queue.table.claim_columns), id))
    return of_rows(queue, [row])[row[0]]


def of_rows(queue: Queue, rows: Sequence[Record]) -> dict[Any, RowSchedule]:
    """Each row's schedule by its id, without the instants that the row has already had."""
    now = queue.database.clock.now()
    claims = [replace(queue.to_claim(row, "", now), scheduled_for=EARLIEST) for row in rows]  # To load past markers.
    schedules = {claim.id: INVALID_SCHEDULE for claim in claims}
    with first_instants.loaded(queue, claims) as unreadable:
        for claim in (each for each in claims if each not in unreadable):
            with suppress(Exception):
                schedules[claim.id] = RowSchedule(own_schedule(queue.spec, claim))
    return schedules
