"""A schedule's coming instants, worked out with no database."""

from collections.abc import Iterator
from datetime import datetime, timedelta, tzinfo
from itertools import islice
from typing import Annotated, NamedTuple

import typer

from deadpool.cli.arguments import App, AsJson, JobName, load
from deadpool.cli.output import complain, print_json, print_table, say, styled
from deadpool.frontend.formatting import schedule_text, time_text
from deadpool.frontend.parsing import read_time
from deadpool.frontend.pool_access import PoolAccess
from deadpool.model.errors import Refused
from deadpool.model.policies import MOST_AT_ONCE
from deadpool.schedules import Schedule, following
from deadpool.schedules.text import duration_text, instant_text
from deadpool.schedules.zones import offset_at


class Instant(NamedTuple):
    local: datetime
    utc: datetime
    clock_change: timedelta
    """How far the clocks have moved since the instant before."""


def next_instants(
    job: JobName,
    limit: Annotated[int, typer.Option(min=1, max=MOST_AT_ONCE, help="The most instants to show.")] = 10,
    after: Annotated[str, typer.Option(metavar="TIME", help="Where to start.")] = "now",
    app: App = None,
    as_json: AsJson = False,
) -> None:
    """Show a job's coming instants, with clock changes marked. Needs no database."""
    spec = PoolAccess(load(app)).spec(job)
    if not isinstance(spec.repeat, Schedule):
        raise Refused(f"{spec.name} has no fixed instants ({schedule_text(spec)}); `deadpool status` has its next run")
    instants = list(islice(_instants(spec.repeat, spec.zone, read_time(after, spec.zone)), limit))
    if spec.delay is not None and spec.model is None:
        complain("with a delay, the first run and an unanchored Every count from the job's first deploy", "note")
    if as_json:
        print_json([each._asdict() for each in instants])
        return
    say(f"{spec.name}: {spec.repeat}" + ("" if instants else "; it has no more instants"))
    if instants:
        print_table(["Local", "UTC", ""], [_cells(each, spec.zone) for each in instants])


def _instants(schedule: Schedule, zone: tzinfo, before: datetime) -> Iterator[Instant]:
    while at := following(schedule, before):
        yield Instant(at.astimezone(zone), at, offset_at(at, zone) - offset_at(before, zone))
        before = at


def _cells(instant: Instant, zone: tzinfo) -> list[object]:
    change = instant.clock_change
    mark = f"clocks went {'forward' if change > timedelta(0) else 'back'} {duration_text(abs(change))}"
    local = f"{instant.local:%a} {time_text(instant.utc, zone)}"
    return [local, instant_text(instant.utc.replace(microsecond=0)), styled(mark if change else "", "yellow")]
