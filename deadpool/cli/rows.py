"""Commands that show rows."""

import json
import textwrap
from collections.abc import Container
from datetime import tzinfo
from typing import Annotated

import typer
from rich.text import Text

from deadpool.cli.arguments import AnyJob, App, AsJson, JobName, RowId, Since, Tenant, Until, load, read_filter
from deadpool.cli.output import STATE_STYLES, complain, print_facts, print_json, print_table, say, styled
from deadpool.frontend.formatting import (
    block_text,
    duration_of,
    exact_time_text,
    note_text,
    span_text,
    state_text,
    time_heading,
    time_text,
)
from deadpool.frontend.pool_access import PoolAccess
from deadpool.frontend.tenants import tenant_as_typed
from deadpool.model.column_types import EARLIEST
from deadpool.model.errors import Refused
from deadpool.model.intent import PENDING, RUNNING, STATES
from deadpool.model.listing import RowFilter, listed_at
from deadpool.model.records import AttemptRecord, InstantRecord, Occurrence
from deadpool.model.spec import Spec
from deadpool.model.text import value_text

LONGEST_NOTE, LARGEST_PAGE = 100, 10_000


def list_rows(
    job: AnyJob = None,
    state: Annotated[str | None, typer.Option(help=f"One of {', '.join(STATES)}.")] = None,
    tenant: Tenant = None,
    since: Since = None,
    until: Until = None,
    limit: Annotated[int, typer.Option(min=1, help="The most rows to show.")] = 20,
    before: Annotated[str | None, typer.Option(metavar="PLACE", help="Go on from where a list stopped.")] = None,
    app: App = None,
    as_json: AsJson = False,
) -> None:
    """List runs and intent rows, newest first."""
    if before is not None and job is None:
        raise typer.BadParameter("--before needs a JOB.")
    access, rows, older = PoolAccess(load(app)), list[Occurrence](), None
    specs = _with_tenant(access, tenant) if job is None else [access.spec(job)]
    for spec in specs:
        wanted = read_filter(access, spec, state=state, since=since, until=until, tenant=tenant)
        of_job, place = _newest(access, spec, wanted, before, limit)
        rows, older = rows + of_job, older or place
    shown = sorted(rows, key=lambda row: listed_at(row) or EARLIEST, reverse=True)[:limit]
    if as_json:
        print_json(shown)
    elif shown:
        _print_rows(access, specs, shown)
    else:
        say("No rows match.")
    if older or len(rows) > limit:
        how = "name a job, or raise --limit" if job is None else f"add --before {older}"
        complain(f"for older rows, {how}", "note")


def show(job: JobName, id: RowId, app: App = None, as_json: AsJson = False) -> None:
    """Show one row and each of its attempts, with tracebacks."""
    pool = load(app)
    access, row = PoolAccess(pool), pool.get(job, id)
    spec = access.spec(job)
    spec = spec.job_of_stage(row.stage) or spec
    has_dead_worker = row.state == RUNNING and row.id in access.ids_with_dead_worker(spec)
    if as_json:
        print_json(row)
    else:
        print_facts(_facts(spec, row, has_dead_worker, access.held_tenants(spec)))
        for attempt in row.attempts:
            _print_attempt(attempt, spec.zone)
    if has_dead_worker:
        complain(
            f"the worker of {spec.name} {row.id} has died; a live worker of that job will recover the row", "warning"
        )


def _with_tenant(access: PoolAccess, tenant: str | None) -> list[Spec]:
    """The jobs that can have rows of this tenant, or with None all."""
    specs, refusals = [], []
    for spec in access.specs.values():
        try:
            read_filter(access, spec, tenant=tenant)
            specs.append(spec)
        except Refused as refusal:
            refusals.append((access.has_tenants(spec), refusal))
    if refusals and not specs:
        raise max(refusals, key=lambda each: each[0])[1]
    return specs


def _newest(
    access: PoolAccess, spec: Spec, wanted: RowFilter, before: str | None, limit: int
) -> tuple[list[Occurrence], str | None]:
    """Up to `limit` rows, however far back they are, and where the list goes on."""
    rows: list[Occurrence] = []
    place = before and before.strip()
    while True:
        page = access.page(spec, wanted, before=place, limit=min(limit - len(rows), LARGEST_PAGE), with_newer=False)
        rows += page.rows
        if page.older in (None, place):
            return rows, None
        if len(rows) == limit:
            return rows, page.older
        place = page.older


def _print_rows(access: PoolAccess, specs: list[Spec], rows: list[Occurrence]) -> None:
    running = {row.job for row in rows if row.state == RUNNING}
    dead = {job: access.ids_with_dead_worker(access.specs[job]) for job in running}
    held = {spec.name: access.held_tenants(spec) for spec in specs}
    times, has_tenants = set(map(time_heading, specs)), any(map(access.has_tenants, specs))
    table = []
    for row in rows:
        spec, at, took = access.specs[row.job], listed_at(row), duration_of(row)
        cells = [row.job, row.id, _state(row, row.state == RUNNING and row.id in dead[row.job])]
        if has_tenants:
            cells.append(tenant_as_typed(row.tenant) if access.has_tenants(spec) else None)
        took_text = None if took is None else span_text(took)
        note = _short_note(spec, row, held[row.job])
        table.append([*cells, at and time_text(at, spec.zone), row.attempt, took_text, note])
    time = times.pop() if len(times) == 1 else "Time"
    print_table(["Job", "Id", "State", *(["Tenant"] if has_tenants else []), time, "Attempts", "Took", "Note"], table)


def _state(row: Occurrence, has_dead_worker: bool) -> Text:
    if has_dead_worker:
        return styled("running (worker dead)", "red")
    return styled(state_text(row), STATE_STYLES.get(row.state, ""))


def _is_held(row: Occurrence, held_tenants: Container[object]) -> bool:
    return row.state == PENDING and row.tenant in held_tenants


def _short_note(spec: Spec, row: Occurrence, held_tenants: Container[object]) -> str:
    note = note_text(row)
    parts = [
        isinstance(row, InstantRecord) and f"instant {exact_time_text(row.scheduled_for, spec.zone)}",
        row.blocked_by is not None and f"waits behind row {row.blocked_by}",
        _is_held(row, held_tenants) and "its tenant is held",
        note if len(note) <= LONGEST_NOTE else f"{note[:LONGEST_NOTE]}...",
    ]
    return "; ".join(part for part in parts if part)


def _facts(spec: Spec, row: Occurrence, has_dead_worker: bool, held_tenants: Container[object]) -> dict[str, object]:
    times = {
        "Missed until": row.missed_until,
        "Due": row.due_at,
        "Started": row.started_at,
        "Finished": row.finished_at,
    }
    documents = {"Payload": row.payload, "Checkpoint": row.checkpoint}
    return {
        "Job": spec.name,
        "Id": row.id,
        "State": _state(row, has_dead_worker),
        "Tenant": tenant_as_typed(row.tenant) if spec.model and spec.model.__tenant__ else None,
        "Stage": None if row.stage is None else value_text(row.stage),
        "Waits behind": None if row.blocked_by is None else f"row {row.blocked_by}",
        "Waits for": "the hold on its tenant to end" if _is_held(row, held_tenants) else None,
        "Note": note_text(row) or None,
        "Trigger": row.trigger,
        "Scheduled for": (exact_time_text if spec.recurrence else time_text)(row.scheduled_for, spec.zone),
        **{name: at and time_text(at, spec.zone) for name, at in times.items()},
        **{name: None if each is None else json.dumps(each, ensure_ascii=False) for name, each in documents.items()},
    }


def _print_attempt(attempt: AttemptRecord, zone: tzinfo) -> None:
    took = duration_of(attempt)
    parts = [
        f"Attempt {attempt.attempt}: {state_text(attempt)}",
        attempt.times > 1 and f"{attempt.times:,} times",
        attempt.started_at and f"started {time_text(attempt.started_at, zone)}",
        took and f"took {span_text(took)}",
        attempt.worker and f"worker {attempt.worker}",
        attempt.trace_id and f"trace {attempt.trace_id}",
    ]
    print()
    say(", ".join(str(part) for part in parts if part))
    if attempt.error:
        print(textwrap.indent(block_text(attempt.error.rstrip()), "    "))
