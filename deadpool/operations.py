"""What the command line and the dashboard share: their one way into a pool's internals, and their words."""

import copy
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import UTC, datetime, time, timedelta, tzinfo
from typing import Any

from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from deadpool.model.errors import PolicyError, Refused, UsageError
from deadpool.model.policies import AfterEach
from deadpool.model.records import AttemptRecord, Event, Occurrence
from deadpool.model.spec import Spec
from deadpool.model.text import printable
from deadpool.pool import Deadpool
from deadpool.schedules import ScheduleError, utc
from deadpool.schedules.text import duration_text
from deadpool.schedules.zones import first_instant, offsets_of
from deadpool.store import inspection, schema, status

EXPLAINED = (UsageError, PolicyError, ScheduleError, SQLAlchemyError)
"""The errors that a front end shows as one line."""

# Narrower than fromisoformat, which reads the offset in "2026-01-02+01:00" as a time of day.
_ISO = re.compile(r"(\d{4}-?\d\d-?\d\d)(?:[T ](\d\d(?::?\d\d(?::?\d\d(?:[.,]\d+)?)?)?) ?(Z|[+-]\d\d(?::?\d\d)?)?)?")


class Internals:
    """The little that the front ends need beyond a pool's public calls."""

    def __init__(self, pool: Deadpool) -> None:
        self._pool = pool
        self.specs, self.spec, self.work = pool._specs, pool._spec, pool._work
        self.address = str(pool._database)

    def only(self, jobs: Iterable[str]) -> Deadpool:
        """A pool of these jobs alone. It is a copy, so that a job can still submit any other through the original."""
        narrowed = copy.copy(self._pool)
        narrowed._specs = {spec.name: spec for spec in map(self.spec, jobs)}
        return narrowed

    def set_threads(self, threads: int) -> None:
        self._pool._options = replace(self._pool._options, threads=threads)

    def listen(self, listener: Callable[[Event], object]) -> None:
        self._pool._options.listeners.append(listener)

    def abandoned(self) -> int:
        launch = self._pool._running()
        service = launch and launch.service
        return len(service.worker.holdings.abandoned) if service else 0

    def backlog_by_tenant(self, spec: Spec, limit: int) -> list[tuple[Any, int]]:
        return status.backlog_by_tenant(self._pool._schema.open([spec]), spec, limit)

    def creation_sql(self) -> str:
        return schema.creation_sql(self._pool._database)

    def check_own_tables(self) -> list[str]:
        """Raise if a worker would refuse our tables, and return warnings. Nothing is changed."""
        current = self._pool._database.read(
            lambda link: schema.is_current(link, migrate=self._pool._schema._may_migrate)
        )
        return [] if current else ["the deadpool_* tables will be created or upgraded on first use"]

    def check_intent_table(self, spec: Spec) -> list[str]:
        return inspection.check_intents(self._pool._database, [spec])


def explain(error: BaseException) -> str:
    """An error as one line, with the password of any URL in it hidden."""
    text = f"the database failed: {error.orig}" if isinstance(error, DBAPIError) else str(error)
    return printable(re.sub(r"(://[^\s:/@]*:)\S*@", r"\1***@", re.sub(r"\s*\n\s*", " ", text.strip())))


def read_time(text: str, zone: tzinfo, *, end: bool = False) -> datetime:
    """A typed time, in `zone` unless it has an offset. A date alone is that day's first instant, or its `end`."""
    tidy = re.sub(r" ?UTC$", "Z", " ".join(text.upper().split()))
    if tidy == "NOW":
        return datetime.now(UTC)
    if not (match := _ISO.fullmatch(re.sub(r"(?<=[T ])(?=\d:)", "0", tidy))):
        unordered = re.match(r"\d\d?[-/.]\d\d?[-/.]\d", tidy)
        cause = "is ambiguous: day and month could be either way round" if unordered else "is not an ISO 8601 time"
        raise Refused(f"{text!r} {cause}; write 2026-01-31, 2026-01-31T07:00 or 2026-01-31T07:00+01:00")
    day, clock, offset = match.groups()
    try:
        wall = datetime.fromisoformat(f"{day}T{clock or time.min}{offset or ''}")
        if clock is None:
            return first_instant(wall + timedelta(1), zone) - timedelta.resolution if end else first_instant(wall, zone)
    except (ValueError, OverflowError) as error:
        raise Refused(f"{text!r} is not a time: {error}") from None
    return utc(wall if offset else _in_zone(wall, zone), "the time")


def _in_zone(wall: datetime, zone: tzinfo) -> datetime:
    before, after = offsets_of(wall, zone)
    if before == after:
        return wall.replace(tzinfo=zone)
    cause = "does not exist" if before < after else "occurs twice"
    either = " or ".join(wall.replace(tzinfo=zone, fold=fold).isoformat() for fold in (0, 1))
    raise Refused(f"{wall} {cause} in {zone}, because the clocks change; write {either}")


def time_text(at: datetime, zone: tzinfo) -> str:
    return f"{at.astimezone(zone):%Y-%m-%d %H:%M:%S %Z}"


def span_text(span: timedelta) -> str:
    """A duration, to the precision that a glance needs."""
    seconds = abs(span.total_seconds())
    for unit, size, least in (("d", 86_400, 2), ("h", 3600, 1), ("min", 60, 1), ("s", 1, 1)):
        if seconds >= size * least:
            return f"{round(seconds / size, 1 if seconds < 10 * size else 0):g} {unit}"
    return f"{seconds * 1000:.0f} ms"


def relative_text(at: datetime) -> str:
    ahead = timedelta(seconds=round((at - datetime.now(UTC)).total_seconds()))
    return "just now" if not ahead else f"in {span_text(ahead)}" if ahead > timedelta(0) else f"{span_text(ahead)} ago"


def next_run_text(at: datetime) -> str:
    return relative_text(at) if at > datetime.now(UTC) else "due now"


def count_text(count: int) -> str:
    return f"{count:,}+" if count >= status.COUNT_CAP else f"{count:,}"


def state_text(row: Occurrence | AttemptRecord) -> str:
    return f"{row.state} ({row.reason})" if row.reason else row.state


def note_text(row: Occurrence) -> str:
    """Why a row did not simply succeed, in one line."""
    if row.error:
        return row.error.partition("\n")[0]
    return f"{row.missed:,} instant(s) not run" if row.missed else ""


def schedule_text(spec: Spec) -> str:
    if isinstance(spec.repeat, AfterEach):
        return f"{duration_text(spec.repeat.gap) or 'at once'} after each run"
    if spec.model is None:
        return str(spec.repeat or "on request")
    when = "each on its own schedule" if "recurrence" in spec.hooks else spec.repeat
    return f"rows of {spec.model.__name__}" + (f", {when}" if when else "")


def duration_of(row: Occurrence | AttemptRecord) -> timedelta | None:
    return row.finished_at - row.started_at if row.started_at and row.finished_at else None


def block_text(text: str) -> str:
    """Text that keeps its lines, with whatever could drive a terminal spelt out."""
    return "\n".join(printable(line.expandtabs(4)) for line in text.split("\n"))
