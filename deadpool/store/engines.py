"""From what the user gave as `database` to the engines that we use."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from sqlalchemy import URL, Engine, QueuePool, create_engine, event, make_url
from sqlalchemy.exc import (
    ArgumentError,
    DisconnectionError,
    InvalidRequestError,
    NoSuchModuleError,
    OperationalError,
    SQLAlchemyError,
)
from sqlalchemy.ext.asyncio import create_async_engine

from deadpool.model.columns import MYSQL
from deadpool.model.errors import SetupError
from deadpool.store import drivers, tls
from deadpool.store.dialects import DIALECTS, Dialect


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
    ours = url.get_driver_name() == dialect.default_driver
    defaults = {name: value for name, value in dialect.connect_args.items() if ours and name not in url.query}
    if url.get_driver_name() in dialect.connect_timeout_drivers and "connect_timeout" not in url.query:
        defaults["connect_timeout"] = 10
    given, needs_tls = arguments.pop("connect_args", {}), False
    if url.get_backend_name() in MYSQL:
        url, secure, needs_tls = tls.take_ssl_mode(url)
        given = secure | given
    try:
        if url.get_dialect().is_async:
            raise SetupError(f"{url.drivername} is an async driver; give a sync URL, and this one as async_engine")
        engine = create_engine(url, connect_args=defaults | given, pool_size=size, max_overflow=-1, **arguments)
    except (ImportError, NoSuchModuleError) as error:
        install = (
            f'"deadpool-jobs[{dialect.extra}]"' if ours else url.get_driver_name().replace("mysqldb", "mysqlclient")
        )
        raise SetupError(f"the driver for {url.drivername} is missing ({error}); pip install {install}") from None
    if needs_tls:
        event.listen(engine, "connect", tls.refuse_plain_text)
    if "read_timeout" in defaults.keys() - given.keys():
        event.listen(engine, "connect", drivers.lift_read_timeout)
    return engine


def open_async_engine(url: URL, **arguments: Any) -> Engine:
    return create_async_engine(url, **arguments).sync_engine


def unpooled(engine: Engine) -> Engine:
    """A view of the engine whose every connection is new, made as its pool makes them. Invalidate each after use."""
    view = engine.execution_options()
    view.raw_connection = lambda: engine.pool.recreate().connect()  # type: ignore[method-assign]
    return view


@contextmanager
def connecting(engine: Engine) -> Iterator[None]:
    """Turn each driver's way of failing to connect into an OperationalError, or a SetupError for a bad option."""
    try:
        yield
    except TypeError as error:
        if "keyword argument" not in str(error):
            raise
        fix = "remove it from the URL"
        if "ssl" in str(error).lower() or "tls" in str(error).lower():
            fix = drivers.TLS_OPTIONS.get(engine.driver, "write it as that driver names it")
        raise SetupError(
            f"the driver {engine.driver} does not take one of the URL's options ({error}); {fix}"
        ) from None
    except Exception as error:
        # The pool raises a bare InvalidRequestError when each connection that it tried was dead.
        unwrapped = isinstance(error, OSError | engine.dialect.loaded_dbapi.Error) or hasattr(error, "sqlstate")
        if type(error) is InvalidRequestError or (unwrapped and not isinstance(error, SQLAlchemyError)):
            raise OperationalError(None, None, error) from error
        raise


def coordination_engine(application: Engine, dialect: Dialect, patience: float) -> Engine:
    """An engine that connects just as the application's does, but whose connections no job can use up."""
    first_connect, connected = threading.Lock(), threading.Event()

    def connect() -> Any:
        # The first connection tells SQLAlchemy's dialect about the server, and the others must wait for that.
        with connecting(application), nullcontext() if connected.is_set() else first_connect:
            # A new pool each time, since it copies the listeners that the application has added so far.
            pooled = application.pool.recreate().connect()
            connected.set()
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
        execution_options={"schema_translate_map": schemas, "skip_user_error_events": True},
    )
    event.listen(engine, "checkin", lambda _, record: record.info.update(idle_since=time.monotonic()))

    @event.listens_for(engine, "checkout")
    def replace_if_dropped(raw: object, record: Any, proxy: object) -> None:
        if time.monotonic() - record.info.pop("idle_since", math.inf) > dialect.longest_idle(patience):
            raise DisconnectionError

    return engine


def _stripped(database: Any) -> Any:
    return database.strip() if isinstance(database, str) else database
