"""Commands that change what runs. None runs a job itself: the workers do, under the job's usual limits."""

from typing import Annotated

import typer

from deadpool.cli.arguments import App, JobName, RowId, load
from deadpool.cli.output import complain, say
from deadpool.frontend.parsing import read_time
from deadpool.frontend.pool_access import PoolAccess
from deadpool.pool import Deadpool


def trigger(
    job: JobName,
    scheduled_for: Annotated[str | None, typer.Option(metavar="TIME", help="Run as if for this instant.")] = None,
    app: App = None,
) -> None:
    """Ask for a run now, and print its id."""
    pool = load(app)
    at = None if scheduled_for is None else read_time(scheduled_for, PoolAccess(pool).spec(job).zone)
    print(pool.trigger(job, scheduled_for=at))
    _note_if_held(pool, job)


def retry(
    job: JobName,
    id: Annotated[str | None, typer.Argument(metavar="[ID]", help="The row's id, as `list` shows it.")] = None,
    failed: Annotated[bool, typer.Option("--failed", help="Retry all of the job's failed rows.")] = False,
    app: App = None,
) -> None:
    """Give a row another attempt, with the same id and scheduled time."""
    if failed == (id is not None):
        raise typer.BadParameter("give either an ID or --failed.")
    pool = load(app)
    if failed:
        say(f"Queued {pool.retry_failed(job):,} failed row(s) of {job}.")
    else:
        pool.retry(job, id)
        say(f"Queued {job} {id}.")
    _note_if_held(pool, job)


def cancel(job: JobName, id: RowId, app: App = None) -> None:
    """Cancel a pending or running row."""
    load(app).cancel(job, id)
    say(f"Cancelled {job} {id}.")


def pause(job: JobName, app: App = None) -> None:
    """Start nothing more of a job, on any worker."""
    load(app).pause(job)
    say(f"Paused {job}. Instants that pass before it is resumed will not run.")


def resume(job: JobName, app: App = None) -> None:
    """Undo a pause."""
    load(app).resume(job)
    say(f"Resumed {job}.")


def backfill(
    job: JobName,
    start: Annotated[str, typer.Argument(metavar="START", help="The first time or day.")],
    end: Annotated[str, typer.Argument(metavar="END", help="The last time or day, included.")],
    app: App = None,
) -> None:
    """Queue the past instants of a range that are neither done nor queued."""
    pool = load(app)
    zone = PoolAccess(pool).spec(job).zone
    ids = pool.backfill(job, read_time(start, zone), read_time(end, zone, end=True))
    say(f"Queued {len(ids):,} instant(s) of {job}.")
    _note_if_held(pool, job)


def _note_if_held(pool: Deadpool, job: str) -> None:
    [status] = PoolAccess(pool).only([job]).status()
    if status.pending and (status.paused or not status.workers):
        cause = "is paused" if status.paused else "has no live worker"
        complain(f"{status.name} {cause}, so this will wait", "note")
