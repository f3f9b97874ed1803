"""Finding out, without waiting for anyone's lock, whether claims still hold."""

import enum
from collections.abc import Sequence

from sqlalchemy import select

from deadpool.model.intent import CANCELLED
from deadpool.store.database import reads
from deadpool.store.link import Link
from deadpool.store.locking import skipping_locked
from deadpool.store.queue import Claim, Queue, signer


class Standing(enum.Enum):
    HELD = "ours, and locked by this transaction"
    LOCKED = "ours, but locked by another transaction, most likely the job's own"
    CANCELLED = "cancelled, and ours to see out"
    ENDED = "already ended by a write of ours"
    LOST = "recovered, or deleted"


@reads
def look(link: Link, queue: Queue, claim: Claim) -> tuple[Standing, str | None]:
    """One claim's standing, without locking its row: LOCKED here means only that it is still ours."""
    return standings(link, queue, [claim], lock=False)[0]


def standings(
    link: Link, queue: Queue, claims: Sequence[Claim], *, lock: bool = True
) -> list[tuple[Standing, str | None]]:
    """Each claim's standing, and its row's state. Without `lock`, no claim is better than LOCKED."""
    c = queue.c
    rows = select(queue.key, c.job_version, c.job_worker, c.job_state, c.job_finished_at).where(queue.keys)
    keys = [claim.key for claim in claims]
    locked = {row[0]: row for row in link.execute(skipping_locked(queue, rows), {"dp_keys": keys})} if lock else {}
    rest = [key for key in keys if key not in locked]
    seen = locked | ({row[0]: row for row in link.execute(rows, {"dp_keys": rest})} if rest else {})

    def standing(claim: Claim) -> tuple[Standing, str | None]:
        _, version, worker, state, finished_at = seen.get(claim.key) or (None, 0, None, None, None)
        changes = version - claim.version
        stopping = changes == 1 and state == CANCELLED and finished_at is None
        if worker == claim.worker and (changes == 0 or stopping):
            ours = Standing.CANCELLED if stopping else Standing.HELD
            return ours if claim.key in locked else Standing.LOCKED, state
        ended = worker == signer(claim.worker) and changes == (2 if state == CANCELLED else 1)
        return Standing.ENDED if ended else Standing.LOST, state

    return [standing(claim) for claim in claims]
