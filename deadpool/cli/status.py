"""Commands that show how jobs and workers stand."""

from datetime import UTC, tzinfo
from typing import Annotated, Any

import typer
from rich.text import Text

from deadpool.cli.arguments import AnyJob, App, AsJson, load
from deadpool.cli.output import complain, print_facts, print_json, print_table, say, styled
from deadpool.frontend.formatting import (
    condition_text,
    count_text,
    next_up_text,
    relative_text,
    schedule_text,
    span_text,
    time_text,
)
from deadpool.frontend.pool_access import PoolAccess
from deadpool.frontend.tenants import tenant_as_typed
from deadpool.model.records import JobStatus, NextUp
from deadpool.model.spec import Spec
from deadpool.store import COUNT_CAP

CONDITION_STYLES = {"ok": "green", "paused": "yellow"}


def status(
    job: AnyJob = None,
    tenants: Annotated[int, typer.Option(min=1, max=COUNT_CAP, help="With a JOB, how many tenants to show.")] = 10,
    app: App = None,
    as_json: AsJson = False,
) -> None:
    """Show each job's condition, last success, next run and backlog, or all about one job."""
    pool = load(app)
    access = PoolAccess(pool)
    if job is not None:
        _show_job(PoolAccess(access.only([job])), tenants, as_json)
    elif as_json:
        print_json(pool.status())
    else:
        headings = ["Job", "Condition", "Last success", "Next", "Pending", "Running", "Failed", "Lag", "Workers"]
        print_table(headings, [_cells(access, each) for each in pool.status()])


def workers(app: App = None, as_json: AsJson = False) -> None:
    """List the live workers, with their jobs, release and problems."""
    alive = load(app).workers()
    if as_json:
        print_json(alive)
        return
    if not alive:
        say("No worker is alive.")
        return
    cells = [(each.id, each.release or "0.1", time_text(each.started_at, UTC), ", ".join(each.jobs)) for each in alive]
    print_table(["Worker", "Release", "Started", "Jobs"], cells)
    for worker in alive:
        for kind, sentences in (("problem", worker.problems), ("warning", worker.warnings)):
            for sentence in sentences:
                say(f"{kind}: {sentence}")


def health(app: App = None, as_json: AsJson = False) -> None:
    """Exit with 0 if all is well, or name each problem and exit with 1."""
    found = load(app).health()
    if as_json:
        print_json(found)
    else:
        for line in found.problems or ["ok"]:
            say(line)
        for line in found.warnings:
            complain(line, "warning")
    raise typer.Exit(0 if found.ok else 1)


def _cells(access: PoolAccess, job: JobStatus) -> list[object]:
    spec = access.specs[job.name]
    next_up = access.next_up(spec)
    return [
        job.name,
        _condition(job),
        time_text(job.last_success_at, spec.zone) if job.last_success_at else "never",
        next_up and _next(next_up, spec.zone),
        count_text(job.pending),
        _running(access, spec, job),
        styled(count_text(job.failed), "red" if job.failed else ""),
        span_text(job.lag) if job.lag else None,
        styled(job.workers, "" if job.workers else "red"),
    ]


def _show_job(access: PoolAccess, most_tenants: int, as_json: bool) -> None:
    (job,), (spec,) = access.statuses(), access.specs.values()
    backlog = access.backlog_by_tenant(spec, most_tenants + 1)
    if as_json:
        tenants = [{"tenant": tenant, "pending": pending} for tenant, pending in backlog[:most_tenants]]
        print_json(vars(job) | {"tenants": tenants})
    else:
        print_facts(_facts(access, spec, job))
        _print_backlog(job, backlog[:most_tenants])
        if held := len(job.paused_tenants):  # A tenant's id above could be taken for their number.
            complain(f"{held:,} tenant(s) are held; `resume {job.name} --tenant TENANT` ends a hold", "note")
    if len(backlog) > most_tenants:
        complain(f"more tenants have pending rows; to see them, add --tenants {most_tenants * 10}", "note")


def _facts(access: PoolAccess, spec: Spec, job: JobStatus) -> dict[str, object]:
    next_up, success = access.next_up(spec), job.last_success_at
    return {
        "Job": job.name,
        "Condition": _condition(job),
        "Runs": schedule_text(spec),
        "Last success": f"{time_text(success, spec.zone)} ({relative_text(success)})" if success else "never",
        "Next": next_up and _next(next_up, spec.zone),
        "Pending": count_text(job.pending),
        "Running": _running(access, spec, job),
        "Failed": count_text(job.failed),
        "Overdue": count_text(job.overdue) if spec.deadline else None,
        "Lag": span_text(job.lag) if job.lag else None,
        "Workers": job.workers,
        "Held tenants": ", ".join(map(tenant_as_typed, job.paused_tenants)) or None,
    }


def _print_backlog(job: JobStatus, backlog: list[tuple[Any, int]]) -> None:
    if not backlog:
        return
    print()
    print_table(["Tenant", "Pending"], [(tenant_as_typed(tenant), count_text(pending)) for tenant, pending in backlog])
    if job.pending >= COUNT_CAP:
        say(f"These are among the {COUNT_CAP:,} oldest pending rows.")


def _condition(job: JobStatus) -> Text:
    return styled(condition_text(job), CONDITION_STYLES.get(job.condition, "red"))


def _next(next_up: NextUp, zone: tzinfo) -> str:
    words = next_up_text(next_up)
    return f"{time_text(next_up.at, zone)} ({words})" if next_up.at else words


def _running(access: PoolAccess, spec: Spec, job: JobStatus) -> object:
    if job.running and (dead := len(access.ids_with_dead_worker(spec))):
        return styled(f"{count_text(job.running)} ({dead:,} on a dead worker)", "red")
    return count_text(job.running)
