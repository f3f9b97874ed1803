"""Commands that change rows and jobs. None runs a job itself: the workers do, under the job's usual limits."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Annotated

import typer

from deadpool.cli.arguments import App, JobName, RowId, RowIds, Since, Tenant, Until, load, read_filter, read_instant
from deadpool.cli.output import complain, say
from deadpool.cli.waits import note_rows_still_put_off, note_why_it_waits
from deadpool.frontend.formatting import exact_time_text, explain, time_text
from deadpool.frontend.pool_access import PoolAccess
from deadpool.frontend.tenants import tenant_as_typed
from deadpool.model.errors import NotFound, Refused
from deadpool.model.intent import FAILED, PENDING
from deadpool.model.listing import RowFilter
from deadpool.model.records import InstantRecord
from deadpool.model.spec import Spec
from deadpool.pool import Deadpool

Instant = Annotated[str | None, typer.Option(metavar="TIME", help="A recurring row's failed or skipped instant.")]


def retry(
    job: JobName,
    ids: Annotated[list[str] | None, typer.Argument(metavar="ID", help="As `list` shows them.")] = None,
    scheduled_for: Instant = None,
    failed: Annotated[bool, typer.Option("--failed", help="Retry the failed rows that the filters list.")] = False,
    tenant: Tenant = None,
    since: Since = None,
    until: Until = None,
    app: App = None,
) -> None:
    """Give rows another attempt, with the same id and scheduled time."""
    if failed == bool(ids):
        raise typer.BadParameter("give either an ID or --failed.")
    if ids and (tenant, since, until) != (None, None, None):
        raise typer.BadParameter("--tenant, --since and --until go with --failed, and not with an ID.")
    if failed and scheduled_for is not None:
        raise typer.BadParameter("--scheduled-for goes with an ID; with --failed, use --since and --until.")
    pool = load(app)
    access = PoolAccess(pool)
    spec = access.spec(job)
    if ids:
        instant = read_instant(scheduled_for, spec)
        _start_each(pool, spec, ids, lambda id: _retry_row(pool, spec, id, instant))
    else:
        _retry_failed(pool, spec, read_filter(access, spec, state=FAILED, tenant=tenant, since=since, until=until))


def cancel(job: JobName, ids: RowIds, scheduled_for: Instant = None, app: App = None) -> None:
    """Cancel pending or running rows, or a stream's failed rows, or dismiss an instant of a recurring row."""
    pool = load(app)
    spec = PoolAccess(pool).spec(job)
    instant = read_instant(scheduled_for, spec)

    def cancel_row(id: str) -> str:
        pool.cancel(job, id, scheduled_for=instant)
        if instant:
            return f"Dismissed {spec.name} {id} for {exact_time_text(instant, spec.zone)}."
        return f"Cancelled {spec.name} {id}."

    if not _for_each(ids, cancel_row):
        raise typer.Exit(1)


def rerun(job: JobName, ids: RowIds, app: App = None) -> None:
    """Have intent rows done again, with a fresh key."""
    pool = load(app)
    spec = PoolAccess(pool).spec(job)

    def rerun_row(id: str) -> str:
        pool.rerun(job, id)
        return f"Asked for {spec.name} {id} to run again."

    _start_each(pool, spec, ids, rerun_row)


def reschedule(
    job: JobName,
    id: RowId,
    at: Annotated[str | None, typer.Option(metavar="TIME", help="By default now, or an intent's next instant.")] = None,
    app: App = None,
) -> None:
    """Move a pending row to another time."""
    pool = load(app)
    spec = PoolAccess(pool).spec(job)
    instant = read_instant(at, spec)

    def move(id: str) -> str:
        pool.reschedule(job, id, at=instant)
        try:
            return f"Moved {spec.name} {id} to {time_text(instant or pool.get(job, id).due_at, spec.zone)}."
        except NotFound:  # A worker has run and deleted it already.
            return f"Moved {spec.name} {id}."

    _start_each(pool, spec, [id], move)


def pause(job: JobName, tenant: Tenant = None, app: App = None) -> None:
    """Start nothing more of a job, or of one of its tenants, on any worker."""
    pool = load(app)
    access = PoolAccess(pool)
    spec = access.spec(job)
    if tenant is None:
        pool.pause(job)
        then = "are caught up afterwards" if spec.catches_up_after_pause else "will not run"
        say(f"Paused {spec.name}. Instants that pass before it is resumed {then}.")
        return
    held = read_filter(access, spec, tenant=tenant).tenant
    pool.pause_tenant(job, held)
    say(f"Paused the tenant {tenant_as_typed(held)} of {spec.name}.")
    if not pool.occurrences(job, state=PENDING, tenant=held, limit=1):
        complain("that tenant has no pending rows; if you expected some, check its spelling and letter case", "note")


def resume(job: JobName, tenant: Tenant = None, app: App = None) -> None:
    """Undo a pause of a job, or end the hold on one of its tenants."""
    pool = load(app)
    access = PoolAccess(pool)
    spec = access.spec(job)
    if tenant is None:
        pool.resume(job)
        say(f"Resumed {spec.name}.")
    else:
        held = read_filter(access, spec, tenant=tenant).tenant
        pool.resume_tenant(job, held)
        say(f"Resumed the tenant {tenant_as_typed(held)} of {spec.name}.")
        if not spec.recurrence:  # There, `retry` may run another instant.
            note_rows_still_put_off(pool, spec, held)
    [status] = PoolAccess(access.only([job])).statuses(cap=1)
    if status.paused:
        complain(f"{spec.name} as a whole is still paused", "note")
    if status.paused_tenants:
        complain(f"{len(status.paused_tenants):,} tenant(s) are still held; `status {spec.name}` lists them", "note")


def forget(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The removed job's name.")], app: App = None
) -> None:
    """Delete a removed job's plan, runs and history."""
    say(f"Forgot {name.strip()}, and deleted its {load(app).forget(name):,} run(s).")


def _retry_row(pool: Deadpool, spec: Spec, id: str, instant: datetime | None) -> str:
    row = pool.get(spec.name, id)
    early = PoolAccess(pool).early_instant(spec, row)
    pool.retry(spec.name, id, scheduled_for=instant)
    if early and instant in (None, early):
        what = "It has no failed instant to run again, so its" if instant is None else "Its"
        return f"Queued {spec.name} {id}. {what} next instant, {time_text(early, spec.zone)}, runs early."
    return f"Queued {spec.name} {id}" + (f" for {exact_time_text(instant, spec.zone)}." if instant else ".")


def _retry_failed(pool: Deadpool, spec: Spec, wanted: RowFilter) -> None:
    access = PoolAccess(pool)
    count = access.retry_failed(spec, wanted)
    say(f"Queued {count:,} failed row(s) of {spec.name}.")
    if spec.recurrence and any(isinstance(row, InstantRecord) for row in access.page(spec, wanted).rows):
        cause = "their rows are running or deleted" if spec.misfire else f"{spec.name} has no misfire policy"
        complain(f"some failed instants were left, since {cause}; to run one, give its ID and --scheduled-for", "note")
    if count:
        note_why_it_waits(pool, spec.name, [wanted.tenant])


def _start_each(pool: Deadpool, spec: Spec, ids: list[str], change: Callable[[str], str]) -> None:
    """`_for_each`, for a change after which the rows should run."""
    tenant_by_id = {}

    def start(id: str) -> str:
        tenant = pool.get(spec.name, id).tenant
        done = change(id)
        tenant_by_id[id] = tenant
        return done

    all_went_well = _for_each(ids, start)
    if tenant_by_id:
        note_why_it_waits(pool, spec.name, list(tenant_by_id.values()))
    for id in tenant_by_id if spec.streams else ():
        with suppress(NotFound):  # A worker has run and deleted it already.
            if (ahead := pool.get(spec.name, id).blocked_by) is not None:
                complain(f"{spec.name} {id} will wait behind row {ahead}, which holds its stream", "note")
    if not all_went_well:
        raise typer.Exit(1)


def _for_each(ids: list[str], change: Callable[[str], str]) -> bool:
    """Change each row and say what was done, also after one is refused. Returns whether none was."""
    all_went_well = True
    for id in dict.fromkeys(ids):
        try:
            say(change(id))
        except (NotFound, Refused) as error:
            complain(explain(error))
            all_went_well = False
    return all_went_well
