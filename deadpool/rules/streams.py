"""Which of a stream's rows may run, and which are parked: moved out of the way of claims until their turn."""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

from deadpool.model.claim import Claim
from deadpool.schedules.instants import TICK

PARKED_AT = datetime(9000, 1, 1, tzinfo=UTC)
"""A parked row's `job_due_at`. Its own time stays in `job_scheduled_for`. This is stored, and so must not change."""
PARKED_AFTER_MOVE_AT = PARKED_AT + TICK
"""The same, for a row whose due time had been moved from its instant, as by a retry, which spares it from expiring."""
PARKED_TIMES = (PARKED_AT, PARKED_AFTER_MOVE_AT)


class Head(NamedTuple):
    """The row that a stream is waiting for: one that is running, or else its first that is pending or failed."""

    id: Any
    is_pending: bool


def behind_another(candidates: Iterable[Claim], heads: Mapping[Any, Head]) -> list[Claim]:
    return [each for each in candidates if each.stream in heads and heads[each.stream] != Head(each.id, True)]


def due_in_its_turn(scheduled_for: datetime | None, due_at: datetime, now: datetime) -> datetime:
    """The due time that a row gets back when it is unparked."""
    if due_at == PARKED_AT and scheduled_for and scheduled_for < now:
        return scheduled_for
    return now if due_at in PARKED_TIMES else due_at
