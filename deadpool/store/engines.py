"""From what the user gave as `database` to the engines that we use."""

import math
import time
from typing import Any

from sqlalchemy import URL, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, DisconnectionError, NoSuchModuleError

from deadpool.model.errors import SetupError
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


def open_engine(url: URL, dialect: Dialect, size: int) -> Engine:
    """An engine for jobs' sessions, for a user who gave only a URL. It connects on first use."""
    ours = url.get_driver_name() == dialect.default_driver
    arguments = {name: value for name, value in dialect.connect_args.items() if ours and name not in url.query}
    try:
        if url.get_dialect().is_async:
            raise SetupError(f"{url.drivername} is an async driver; give a sync URL, and this one as async_engine")
        engine = create_engine(url, connect_args=arguments, pool_size=size, max_overflow=-1)
    except (ImportError, NoSuchModuleError) as error:
        install = f'"deadpool-jobs[{dialect.extra}]"' if ours else url.get_driver_name()
        raise SetupError(f"the driver for {url.drivername} is missing ({error}); pip install {install}") from None
    if "read_timeout" in arguments:
        # It was for the handshake, which PyMySQL's connect_timeout does not cover. A job's queries may take longer.
        event.listen(engine, "connect", lambda raw, _: setattr(raw, "_read_timeout", None))
    return engine


def coordination_engine(application: Engine, dialect: Dialect, patience: float) -> Engine:
    """An engine that connects just as the application's does, but whose connections no job can use up."""
    spare = application.pool.recreate()

    def connect() -> Any:
        pooled = spare.connect()
        pooled.detach()
        return pooled.dbapi_connection

    # In autocommit, a read is one round trip; Database.write begins transactions itself.
    engine = create_engine(
        application.url,
        creator=connect,
        isolation_level="AUTOCOMMIT",
        pool_size=8,
        max_overflow=-1,
        pool_use_lifo=True,
        pool_reset_on_return=None,
        execution_options={"schema_translate_map": application.get_execution_options().get("schema_translate_map")},
    )
    event.listen(engine, "connect", lambda raw, _: dialect.set_up(raw, patience))
    event.listen(engine, "checkin", lambda _, record: record.info.update(idle_since=time.monotonic()))

    @event.listens_for(engine, "checkout")
    def replace_if_dropped(raw: object, record: Any, proxy: object) -> None:
        if time.monotonic() - record.info.pop("idle_since", math.inf) > dialect.longest_idle(patience):
            raise DisconnectionError

    return engine


def _stripped(database: Any) -> Any:
    return database.strip() if isinstance(database, str) else database
