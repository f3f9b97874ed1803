"""For simulations: moves new intents from the database's real clock onto the virtual one."""

from collections.abc import Iterable
from contextlib import suppress

from sqlalchemy import select
from sqlalchemy.exc import OperationalError

from deadpool.model.intent import PENDING
from deadpool.model.spec import Spec
from deadpool.store.database import Database
from deadpool.store.link import Link
from deadpool.store.queue import in_state, queue_of


class Stamper:
    """A new row that is due between two readings of the real clock got that time from its server default."""

    def __init__(self, database: Database, specs: Iterable[Spec]) -> None:
        self._database = database
        self._queues = [queue_of(spec, database.dialect) for spec in specs if spec.model]
        self._since = database.read(Link.database_time)

    def stamp(self) -> None:
        # Locked by a job that is asleep: the next call covers this one's stretch too.
        with suppress(OperationalError):
            if self._queues:
                self._database.read(self._stamp)

    def _stamp(self, link: Link) -> None:
        until = link.database_time()
        for queue in self._queues:
            c = queue.c
            new = (in_state(c, PENDING), c.job_version == 0, c.job_due_at.between(self._since, until))
            if link.execute(select(queue.key).where(*new).limit(1)).first():
                link.execute(queue.update().where(*new).values(job_due_at=link.clock.now()))
        self._since = until
