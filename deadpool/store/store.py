"""The store's front door: it checks the tables, and hands out each job's queue and the other parts."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import URL, Connection, Engine, MetaData
from sqlalchemy.ext.asyncio import AsyncEngine
from sqlalchemy.orm import Session

from deadpool.model.errors import SetupError
from deadpool.model.spec import Spec
from deadpool.store.admin.admin import Admin
from deadpool.store.admin.throughput import Throughput
from deadpool.store.db import preflight
from deadpool.store.db.clock import Clock
from deadpool.store.db.database import SIMULATED, Database
from deadpool.store.db.joined import JoinedDatabase
from deadpool.store.db.recipes import EngineRecipe
from deadpool.store.db.session_classes import BoundSession, SessionClasses, Sessions
from deadpool.store.db.transaction import Transaction
from deadpool.store.dialects.base import Backend
from deadpool.store.plans import Plans
from deadpool.store.poll import Poller
from deadpool.store.queues import retention, run_connection
from deadpool.store.queues.intents import IntentQueue
from deadpool.store.queues.ledger import LedgerQueue
from deadpool.store.queues.queue import Queue
from deadpool.store.schema.migrations import Schema
from deadpool.store.wakeups import Wakeups
from deadpool.store.workers import Workers


class Store:
    """One pool's database. Building it touches nothing; `open` sees to the tables.

    Its operations raise `Busy` when they have lost to a lock, and `Unavailable` in an outage.
    """

    def __init__(
        self,
        database: str | URL | Engine | Connection,
        *,
        patience: float,
        threads: int = 1,
        async_engine: AsyncEngine | None = None,
        migrate: bool = True,
        owns_engine: bool = False,
        schema: str | None = None,
        sessions: Sessions | None = None,
        simulated_clock: Clock | None = None,
    ) -> None:
        self._database: Database
        if isinstance(database, Connection) and simulated_clock:
            self._database = JoinedDatabase(database, patience, schema)
        else:
            self._database = Database(database, patience, threads, async_engine, owns_engine, schema)  # type: ignore[arg-type]
        if simulated_clock:
            self._database.clock, self._database.is_simulated = simulated_clock, True
        self.clock = self._database.clock
        self.patience = patience
        """The seconds that one of our own transactions may take before its connection is taken to have hung."""
        self.longest_commit = 2 * patience
        """The seconds within which a commit has ended, or its connection has been cut for hanging."""
        self._session_classes = SessionClasses(sessions, self._database)
        self._session_classes.check(may_import=False)
        self._queues: dict[Spec, Queue] = {}
        self.schema = Schema(self._database, migrate=migrate)
        self.plans, self.workers, self.wakeups = Plans(self._database), Workers(self._database), Wakeups(self._database)
        self.admin = Admin(self._database, self.schema, self.workers, self.wakeups)
        self.throughput = Throughput(self._database)

    def __str__(self) -> str:
        return str(self._database)

    @property
    def is_simulated(self) -> bool:
        return self._database.is_simulated

    @property
    def engine(self) -> Engine:
        """The application's engine."""
        return self._database.application

    @property
    def async_engine(self) -> AsyncEngine | None:
        return self._database.async_engine

    def queue(self, spec: Spec) -> Queue:
        """The job's rows. This is the one place that asks whether they are in the ledger or in an intent table."""
        if spec not in self._queues:
            self._queues.setdefault(
                spec, (IntentQueue if spec.model else LedgerQueue)(self._database, self._session_classes, spec)
            )
        return self._queues[spec]

    def open(self, specs: Iterable[Spec] = ()) -> list[Queue]:
        """These jobs' queues, with our tables current and the jobs' own tables checked."""
        queues = [self.queue(spec) for spec in specs]
        self.schema.open(queues)
        return queues

    def poller(self, queues: Collection[Queue]) -> Poller:
        return Poller(self._database, queues)

    def prune_bookkeeping(self) -> bool:
        """Delete one batch of expired workers, rate buckets and intents' errors. Returns whether more is left."""
        return self._database.write(retention.prune_bookkeeping)

    def close(self) -> None:
        """Close idle connections. The next use opens new ones."""
        self._database.close()

    # Starting a worker

    def driver_warnings(self) -> list[str]:
        return self._database.driver_warnings()

    def server_warnings(self) -> list[str]:
        return self._database.read(lambda transaction: transaction.dialect.server_warnings(transaction.connection))

    def check_engines(self, specs: Collection[Spec]) -> list[str]:
        """Raise if the Engines cannot serve these jobs, and return warnings."""
        # The application may have added listeners since these connections were opened.
        self._database.coordination.dispose()
        self._session_classes.check(may_import=True)
        return preflight.check_engines(self._database, specs)

    def address(self) -> "Address":
        database = self._database
        engine = EngineRecipe(database.url) if database.owns_engine else EngineRecipe.of(database.application)
        engines = [(engine, database.locations.get(database.application))]
        if database.async_engine:
            inner = database.async_engine.sync_engine
            engines.append((EngineRecipe.of(inner), database.locations.get(inner)))
        sessions = self._session_classes.given
        return Address(
            engines, database.patience, database.tables.schema, sessions if isinstance(sessions, str) else None
        )

    # Outages

    @property
    def outage_at(self) -> float:
        """When, on the monotonic clock, this process last found the database unavailable."""
        return self._database.outage_at

    def note_outage(self) -> None:
        self._database.note_outage()

    def probe(self, *, awaited: bool, wait_for_pool: bool) -> Exception | None:
        """Commit a trial write as an attempt would, through the async engine if `awaited`. Returns why it could not.

        Unless `wait_for_pool`, it opens a connection of its own when the engine's pool has none idle.
        """
        engine = (self._database.async_sessions if awaited else None) or self._database.sessions
        pooled = wait_for_pool or run_connection.has_idle_connection(engine)
        return run_connection.probe(self._database, engine, pooled=pooled)

    def cut_hung_connections(self) -> None:
        """Cut the connections that have hung, so that their threads raise and reconnect. It never blocks."""
        self._database.cut_hung_connections()

    def give_up(self, threads: Collection[int]) -> None:
        """End what these threads are waiting for in the database, so that it cannot take effect later."""
        self._database.give_up(threads)

    def end_backend(self, backend: Backend | None) -> None:
        """Have the server end what a process that has been killed was running there."""
        self._database.end_backend(backend)()

    # Simulations

    def create_tables(self, each: Iterable[MetaData]) -> None:
        """Create our tables and these, unless that would commit a test's transaction."""
        database = self._database
        if isinstance(database, JoinedDatabase) and not database.dialect.can_roll_back_tables():
            if not self.schema.is_current():
                raise SetupError(
                    "the deadpool_* tables are not ready, and creating them would commit the test's transaction; "
                    "call pool.migrate() and create_all() before it begins"
                )
            return
        for metadata in each:
            metadata.create_all(database.join() if isinstance(database, JoinedDatabase) else database.application)

    def engines(self) -> list[Engine]:
        return [self._database.application, self._database.coordination]

    def session(self) -> Session:
        """A session of the application's, in which any pool's `submit` uses this store's ledger and clock."""
        database, classes = self._database, self._session_classes
        session = classes.of_application(BoundSession)
        session.bind = database.join() if isinstance(database, JoinedDatabase) else database.application
        session.join_transaction_mode, session.info[SIMULATED] = "create_savepoint", database
        if classes.given is None:
            session.expire_on_commit = True
        return session

    def database_time(self) -> datetime:
        return self._database.read(Transaction.database_time)


@dataclass(frozen=True)
class Address:
    """What a child process needs to open the same database in the same way."""

    engines: list[tuple[EngineRecipe, preflight.Location | None]]
    """The engine, and the async engine if there is one."""
    patience: float
    schema: str | None
    sessions: str | None

    def open(self) -> Store:
        engine, *others = (preflight.build_in_child(recipe, location) for recipe, location in self.engines)
        async_engine = AsyncEngine(others[0]) if others else None
        return Store(
            engine,
            patience=self.patience,
            async_engine=async_engine,
            owns_engine=True,
            schema=self.schema,
            sessions=self.sessions,
        )
