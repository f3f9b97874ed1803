"""From what the user gave as `database` to the engines that we use."""

import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

from sqlalchemy import URL, Engine, QueuePool, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError, DisconnectionError, NoSuchModuleError
from sqlalchemy.exc import TimeoutError as PoolTimeout
from sqlalchemy.ext.asyncio import create_async_engine

from deadpool.model.errors import SetupError
from deadpool.store.db.errors import Unavailable
from deadpool.store.dialects import DIALECTS, Dialect, drivers
from deadpool.store.dialects.base import Backend, Watch

BACKEND = "deadpool.backend"
_IDLE_SINCE = "deadpool.idle_since"


class HookFailed(Unavailable):
    """The application's own code has failed to make a connection, as when a token service is down."""


def read_url(database: object) -> URL:
    """The URL of a database that workers can share, with the driver that our extras install unless it names one."""
    try:
        url = database.url if isinstance(database, Engine) else make_url(_stripped(database))
    except (ArgumentError, ValueError):
        # The text is not shown, since it may hold a password.
        found = "no valid URL" if isinstance(database, str) else f"of type {type(database).__name__}"
        raise SetupError(f'database is {found}; use a URL, such as "sqlite:///app.db", or a sync Engine') from None
    backend, _, driver = url.drivername.lower().partition("+")
    backend = "postgresql" if backend == "postgres" else backend
    if backend not in DIALECTS:
        raise SetupError(f"Deadpool does not support {backend}; use SQLite, PostgreSQL, MariaDB or MySQL")
    if backend == "sqlite" and is_in_memory(url):
        raise SetupError('an in-memory SQLite database cannot be shared by threads; use a file: "sqlite:///app.db"')
    return url.set(drivername=f"{backend}+{driver or DIALECTS[backend].default_driver}")


def is_in_memory(url: URL) -> bool:
    return not url.database or ":memory:" in url.database or url.query.get("mode") == "memory"


def open_engine(url: URL, dialect: Dialect, size: int, **arguments: Any) -> Engine:
    """An engine for jobs' sessions, for a user who gave only a URL, or for a child. It connects on first use."""
    url, defaults, listeners = dialect.connect_arguments(url)
    connect_arguments = {name: value for name, value in defaults.items() if name not in url.query}
    connect_arguments |= arguments.pop("connect_args", {})
    try:
        if url.get_dialect().is_async:
            raise SetupError(f"{url.drivername} is an async driver; give a sync URL, and this one as async_engine")
        engine = create_engine(url, connect_args=connect_arguments, pool_size=size, max_overflow=-1, **arguments)
    except (ImportError, NoSuchModuleError) as error:
        driver = url.get_driver_name()
        package = (
            f'"deadpool-jobs[{dialect.extra}]"' if driver == dialect.default_driver else drivers.package_of(driver)
        )
        raise SetupError(f"the driver for {url.drivername} is missing ({error}); pip install {package}") from None
    for listener in listeners:
        event.listen(engine, "connect", listener)
    return engine


def open_async_engine(url: URL, **arguments: Any) -> Engine:
    return create_async_engine(url, **arguments).sync_engine


@contextmanager
def connecting(engine: Engine) -> Iterator[None]:
    """Turn each way of failing to connect into `Unavailable`, or into a SetupError for an option that is not known."""
    try:
        yield
    except (SetupError, PoolTimeout):
        raise
    except Exception as error:
        if isinstance(error, TypeError) and "keyword argument" in str(error):
            raise SetupError(drivers.unknown_option(engine.driver, error)) from None
        cause = error.orig if isinstance(error, DBAPIError) and error.orig else error
        from_driver = isinstance(cause, OSError | engine.dialect.loaded_dbapi.Error) or hasattr(cause, "sqlstate")
        raise (Unavailable if from_driver else HookFailed)(None, None, cause) from error


def coordination_engine(application: Engine, dialect: Dialect, patience: float, watch: Watch) -> Engine:
    """An engine that connects just as the application's does, but whose connections no job can use up.

    A link may hang as soon as it is open, so `watch` covers each statement that sets one up.
    """
    first_connect, connected = threading.Lock(), threading.Event()

    def watched(raw: Any) -> AbstractContextManager[None]:
        return watch(dialect.cutter(application.driver, raw))

    def connect() -> Any:
        # The first connection tells SQLAlchemy's dialect about the server, and the others must wait for that.
        with connecting(application), nullcontext() if connected.is_set() else first_connect, ExitStack() as stack:
            # A new pool each time, since it copies the listeners that the application has added so far.
            pool = application.pool.recreate()
            event.listen(pool, "connect", lambda raw, _: stack.enter_context(watched(raw)), insert=True)
            pooled = pool.connect()
            connected.set()
            # The application's listeners are on the dialect too, and may turn errors that we handle into its own.
            translates_errors = bool(application.dialect.dispatch.handle_error.listeners)
            engine.update_execution_options(skip_user_error_events=translates_errors)
            pooled.detach()
            raw: Any = pooled.dbapi_connection
            dialect.set_up(raw, patience)
            # In autocommit, a read is one round trip; Database.write begins transactions itself.
            application.dialect.set_isolation_level(raw, "AUTOCOMMIT")
            return raw

    # The application's own dialect object, which has its JSON functions and all else that create_engine was given.
    pool = QueuePool(
        connect, dialect=application.dialect, pool_size=8, max_overflow=-1, use_lifo=True, reset_on_return=None
    )
    schemas = application.get_execution_options().get("schema_translate_map")
    engine = Engine(
        pool,
        application.dialect,
        application.url,
        hide_parameters=application.hide_parameters,
        execution_options={"schema_translate_map": schemas},
    )
    dialect.for_coordination(engine)
    event.listen(engine, "checkin", note_idle)

    @event.listens_for(engine, "connect")
    def identify(raw: object, record: Any) -> None:
        with watched(raw):
            backend_of(record, application, dialect)

    @event.listens_for(engine, "checkout")
    def replace_if_dropped(raw: object, record: Any, proxy: object) -> None:
        if (seconds_idle(record) or 0) > dialect.longest_idle(patience):
            raise DisconnectionError

    return engine


def note_idle(raw: object, record: Any) -> None:
    """A `checkin` listener that records when the connection went back to its pool."""
    record.info[_IDLE_SINCE] = time.monotonic()


def seconds_idle(record: Any) -> float | None:
    """For a `checkout` listener: how long the connection has been in its pool, or None if it is new."""
    since: float | None = record.info.pop(_IDLE_SINCE, None)
    return None if since is None else time.monotonic() - since


def backend_of(pooled: Any, engine: Engine, dialect: Dialect) -> Backend | None:
    """The backend of a pool's connection that is between transactions. The server is asked once."""
    if BACKEND not in pooled.info:
        raw, pooled.info[BACKEND] = pooled.dbapi_connection, None
        # A server that will not say can still do the work, and a connection that has died fails at its next use.
        with suppress(Exception):
            pooled.info[BACKEND] = dialect.identify_backend(engine.driver, raw, pooled.driver_connection)
        with suppress(Exception):
            raw.rollback()
    return pooled.info[BACKEND]  # type: ignore[no-any-return]


def _stripped(database: Any) -> Any:
    return database.strip() if isinstance(database, str) else database
