"""Deleting what is past keeping, a small batch at a time. Each function says whether more is left."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from sqlalchemy import delete, exists, select, tuple_

from deadpool.model.checks import require_finished
from deadpool.model.intent import CANCELLED, DONE, ENDED, SKIPPED
from deadpool.model.policies import MOST_AT_ONCE
from deadpool.model.spec import Spec
from deadpool.store import loading
from deadpool.store.database import Database, writes
from deadpool.store.grouping import grouped
from deadpool.store.link import Link, Query
from deadpool.store.locking import lock_first
from deadpool.store.lookup import refuse_shared_keys
from deadpool.store.outcomes import row_key
from deadpool.store.queue import in_state, queue_of
from deadpool.store.registry import REMEMBERED
from deadpool.store.sessions import RunSession
from deadpool.store.tables import attempts, claims, ledger, workers

BATCH = 500
SET_ASIDE_FOR = timedelta(hours=1)
_later = ledger.alias("later")
_SUPERSEDED = exists().where(_later.c.job == ledger.c.job, in_state(_later.c, *ENDED), _later.c.id > ledger.c.id)


@writes
def prune_ledger(link: Link, specs: Sequence[Spec], keep: timedelta) -> bool:
    """Delete these jobs' finished rows, with their attempts, except for each job's newest."""
    c, jobs = ledger.c, [spec.name for spec in specs]
    old = select(c.id, c.job).where(c.job.in_(jobs), in_state(c, *ENDED), _SUPERSEDED)
    old = old.where(c.job_finished_at < link.clock.now() - keep)
    doomed = lock_first(link, queue_of(specs[0], link.dialect), old, BATCH)
    for job, rows in grouped(doomed, lambda row: row.job).items():
        keys = [row.id for row in rows]
        link.execute(delete(ledger).where(c.id.in_(keys)))
        _forget_attempts(link, job, keys)
    return len(doomed) == BATCH


def prune_intents(database: Database, spec: Spec, keep: timedelta, set_aside: dict[object, datetime]) -> bool:
    """Archive and delete finished rows, except failed ones. One that will not go is `set_aside` for a while."""
    queue, now = queue_of(spec, database.dialect), database.clock.now()
    for key in [key for key, until in set_aside.items() if until <= now or len(set_aside) >= MOST_AT_ONCE]:
        del set_aside[key]
    c = queue.c
    old = select(*queue.claim_columns).where(in_state(c, DONE, SKIPPED, CANCELLED), c.job_finished_at < now - keep)
    first = old.where(queue.key.not_in(list(set_aside))).limit(BATCH)
    keys = database.read(lambda link: link.execute(first).scalars().all())
    try:
        return bool(keys) and _delete_intents(database, spec, old.where(queue.key.in_(keys))) == BATCH
    except Exception as error:
        for key in () if database.is_passing(error) else keys:
            try:
                _delete_intents(database, spec, old.where(queue.key == key))
            except Exception:
                set_aside[key] = now + SET_ASIDE_FOR
        raise


def _delete_intents(database: Database, spec: Spec, rows: Query) -> int:
    queue = queue_of(spec, database.dialect)
    session = RunSession(database, queue)
    try:
        link = database.link(session.connection())
        locked = link.execute(rows.with_for_update(skip_locked=True)).all()
        if doomed := [queue.claim_from(row, spec.name, "", link.clock.now()) for row in locked]:
            refuse_shared_keys(link, queue, [each.key for each in doomed])
            loading.fetch(session, queue, doomed)
            require_finished(spec.job.archive([each.row for each in doomed], session), f"{spec.name}.archive")
            # Through the ORM, so that the application's cascades apply.
            for each in doomed:
                session.delete(each.row)
            _forget_attempts(link, spec.name, [each.key for each in doomed])
            session.commit_unguarded()
        return len(doomed)
    finally:
        session.discard()


@writes
def prune_bookkeeping(link: Link) -> bool:
    """Delete the notes on dead workers, on claims that have left their window, and on intents' old errors."""
    now, more = link.clock.now(), False
    for table, cutoff in ((workers, now - REMEMBERED), (claims, now), (attempts, now)):
        key = list(table.primary_key)
        expired = select(*key).where(table.c.expires_at < cutoff).limit(BATCH).with_for_update(skip_locked=True)
        if keys := [tuple(row) for row in link.execute(expired)]:
            link.execute(delete(table).where(tuple_(*key).in_(keys)))
        more |= len(keys) == BATCH
    return more


def _forget_attempts(link: Link, job: str, keys: Sequence[object]) -> None:
    link.execute(delete(attempts).where(attempts.c.job == job, attempts.c.row_key.in_(map(row_key, keys))))
