"""Waking workers when work is committed. Only ever a hint: whatever it misses, the next poll finds."""

import logging
import threading
import time
import weakref
import zlib
from collections.abc import Callable
from typing import Any, Protocol

from sqlalchemy import Connection, event
from sqlalchemy.orm import Mapper, Session, object_session

from deadpool.model.intent import Intent
from deadpool.model.spec import Spec
from deadpool.store import drivers
from deadpool.store.database import Database
from deadpool.store.queue import queue_of

QUIET = 0.02
"""The least time between two notifications on one topic. A hinted worker looks again after longer than this."""

log = logging.getLogger("deadpool")
_last_sent: dict[int, float] = {}


class Listener(Protocol):
    def hint(self, topic: int) -> None: ...


LISTENERS: weakref.WeakSet[Listener] = weakref.WeakSet()
"""The workers in this process."""


def topic_of(spec: Spec, database: Database) -> int:
    return _topic(queue_of(spec, database.dialect).table.name if spec.model else spec.name)


def announce(database: Database, spec: Spec) -> None:
    """Say that something about this job has just been committed."""
    try:
        database.read(lambda link: _send(topic_of(spec, database), link.connection))
    except Exception:
        log.debug("could not wake workers", exc_info=True)


def announce_after_commit(session: Session, connection: Connection, topic: int) -> None:
    session.info.setdefault("deadpool.hints", {})[topic] = connection


def listen(database: Database, listener: Listener, stopped: threading.Event, connected: Callable[[], None]) -> None:
    """Pass other processes' hints on until `stopped` is set or the connection breaks."""
    if not drivers.can_listen(driver := database.application.driver):
        return
    with database.coordination.connect() as connection:
        raw: Any = connection.connection.driver_connection
        try:
            # Behind a pooler, LISTEN would be left on a server connection that others go on to use.
            if connection.exec_driver_sql("SELECT pg_backend_pid()").scalar() != raw.info.backend_pid:
                return
            connection.exec_driver_sql("LISTEN deadpool")
            connected()
            while not stopped.is_set():
                for payload in drivers.notifications(driver, raw, 0.25):
                    if payload.isdecimal():
                        listener.hint(int(payload))
                    if stopped.is_set():
                        break
        finally:
            connection.invalidate()


def _topic(name: str) -> int:
    return zlib.crc32(name.encode())


def _send(topic: int, connection: Connection) -> None:
    for listener in list(LISTENERS):
        listener.hint(topic)
    if connection.dialect.name != "postgresql" or time.monotonic() - _last_sent.get(topic, -QUIET) < QUIET:
        return
    _last_sent[topic] = time.monotonic()
    # After the application's transaction, never in it: NOTIFY takes a lock that would queue all their commits.
    raw = connection.connection.dbapi_connection
    try:
        drivers.execute_and_commit(connection.dialect.driver, raw, f"NOTIFY deadpool, '{topic}'")
    except Exception:
        connection.invalidate()
        log.debug("could not wake workers", exc_info=True)


@event.listens_for(Intent, "after_insert", propagate=True)
def _note_insert(mapper: Mapper[Any], connection: Connection, row: Intent) -> None:
    if session := object_session(row):
        announce_after_commit(session, connection, _topic(mapper.local_table.description))


@event.listens_for(Session, "after_commit")
def _announce_commit(session: Session) -> None:
    if not session.in_nested_transaction():
        for topic, connection in session.info.pop("deadpool.hints", {}).items():
            if not connection.closed and not connection.invalidated and not connection.in_transaction():
                _send(topic, connection)
