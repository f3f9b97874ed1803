"""Waking workers when work is committed. Nothing depends on it: whatever a wake-up misses, the next poll finds."""

import logging
import os
import time
import weakref
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from socket import socket
from typing import Any, Protocol

from sqlalchemy import Connection, event
from sqlalchemy import Dialect as DriverDialect
from sqlalchemy.orm import Mapper, Session, object_session

from deadpool.model.intent import Intent
from deadpool.store.db.database import Database
from deadpool.store.dialects import DIALECTS
from deadpool.store.requests import CancelRequest

WAKEUP_GAP = 0.02
"""The least time between an engine's notifications on one topic. A worker that is woken polls once it has passed."""

log = logging.getLogger("deadpool")
_last_sent: weakref.WeakKeyDictionary[DriverDialect, dict[int, float]] = weakref.WeakKeyDictionary()
"""When each engine last notified each topic. The key is its dialect object, which the engine's copies share."""


class Subscriber(Protocol):
    """A worker's side of wake-ups. Any thread may call it."""

    def wake_up(self, topic: int) -> None: ...
    def release_unstarted(self, topic: int) -> None: ...

    def cancel(self, request: CancelRequest) -> None: ...


_SUBSCRIBERS: set[weakref.ref[Subscriber]] = set()
"""No WeakSet, since that cannot be copied while another thread changes it."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_SUBSCRIBERS.clear)  # The parent's threads may have held their locks.


def topic_of(name: str) -> int:
    """The topic for a ledger job's or an intent table's name. Workers of every release must agree on it."""
    return zlib.crc32(name.encode())


class Wakeups:
    def __init__(self, database: Database) -> None:
        self._database = database

    def subscribe(self, subscriber: Subscriber) -> None:
        """Hear of what this process commits."""
        _SUBSCRIBERS.add(weakref.ref(subscriber, _SUBSCRIBERS.discard))

    def unsubscribe(self, subscriber: Subscriber) -> None:
        _SUBSCRIBERS.discard(weakref.ref(subscriber))

    def listen(self, stop: socket) -> Generator[list[int], None, None]:
        """Yield the topics of other processes' wake-ups, as `Dialect.listen` does, or end if the database has none."""
        database = self._database
        return database.dialect.listen(self._listening_connection, database.application.driver, database.watched, stop)

    def subscribers(self) -> list[Subscriber]:
        """The workers in this process, whatever their database."""
        return _subscribers()

    def send(self, topic: int) -> None:
        """Say that something on this topic has just been committed."""
        try:
            self._database.read(lambda transaction: _send(topic, transaction.connection))
        except Exception:
            log.debug("could not wake workers", exc_info=True)

    @contextmanager
    def _listening_connection(self) -> Iterator[Connection]:
        with self._database.coordination.connect() as connection:
            try:
                yield connection
            except Exception:
                self._database.note_outage()
                raise
            finally:
                connection.invalidate()  # Or it would go on listening in the pool.


def send_after_commit(session: Session, connection: Connection, topic: int) -> None:
    session.info.setdefault("deadpool.wakeups", {})[topic] = connection


def _subscribers() -> list[Subscriber]:
    return [subscriber for each in _SUBSCRIBERS.copy() if (subscriber := each())]


def _send(topic: int, connection: Connection) -> None:
    for subscriber in _subscribers():
        subscriber.wake_up(topic)
    dialect = DIALECTS.get(connection.dialect.name)
    # A connection that is in a transaction is a test's, which notifying would commit.
    if dialect is None or connection.in_transaction():
        return
    now, last_sent = time.monotonic(), _last_sent.setdefault(connection.dialect, {})
    if now - last_sent.get(topic, -WAKEUP_GAP) < WAKEUP_GAP:
        return
    last_sent[topic] = now
    # After the application's transaction, never in it: NOTIFY takes a lock that would queue all their commits.
    try:
        dialect.notify(connection, topic)
    except Exception:
        connection.invalidate()
        log.debug("could not wake workers", exc_info=True)


@event.listens_for(Intent, "after_insert", propagate=True)
def _note_insert(mapper: Mapper[Any], connection: Connection, row: Intent) -> None:
    if session := object_session(row):
        send_after_commit(session, connection, topic_of(mapper.local_table.description))


@event.listens_for(Session, "after_commit")
def _send_for_commit(session: Session) -> None:
    if not session.in_nested_transaction():
        for topic, connection in session.info.pop("deadpool.wakeups", {}).items():
            if not connection.closed and not connection.invalidated and not connection.in_transaction():
                _send(topic, connection)
