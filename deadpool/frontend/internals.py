"""The front ends' one way past a pool's public calls."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from deadpool.model.records import Event
from deadpool.model.spec import Spec
from deadpool.pool import Deadpool
from deadpool.store import inspection, preflight, schema, status


class Internals:
    def __init__(self, pool: Deadpool) -> None:
        self._pool = pool
        self.specs, self.spec, self.work = pool._specs, pool._spec, pool._work
        self.address = str(pool._database)

    def only(self, jobs: Iterable[str]) -> Deadpool:
        """A pool of these jobs alone. The original can still submit any job, and stops the worker that this starts."""
        narrowed = copy.copy(self._pool)
        narrowed._specs = {spec.name: spec for spec in map(self.spec, jobs)}
        return narrowed

    def set_threads(self, threads: int) -> None:
        self._pool._options = replace(self._pool._options, threads=threads)

    def listen(self, listener: Callable[[Event], object]) -> None:
        self._pool._options.listeners.append(listener)

    def abandoned(self) -> int:
        launch = self._pool._launcher.running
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

    def check_setup(self) -> list[str]:
        """Raise if a worker would refuse the pool's Engines, and return warnings about them and the server."""
        database = self._pool._database
        of_server = database.read(lambda link: link.dialect.server_warnings(link.connection))
        return [*self._pool._warnings(), *of_server, *preflight.check_engines(database, self.specs.values())]

    def check_intent_table(self, spec: Spec) -> list[str]:
        return inspection.check_intents(self._pool._database, [spec])
