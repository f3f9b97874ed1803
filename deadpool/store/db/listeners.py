"""Finds the application's own SQLAlchemy listeners, among those of SQLAlchemy and of Deadpool."""

import inspect
import operator
from collections.abc import Iterable
from types import FunctionType
from typing import Any

from sqlalchemy import Engine
from sqlalchemy.orm import Session

_FLUSH_EVENTS = operator.attrgetter(
    *("before_flush", "after_flush", "after_flush_postexec", "pending_to_persistent", "pending_to_transient"),
    *("after_begin", "after_transaction_end", "after_rollback", "after_soft_rollback"),
)
_OUR_COMMIT_LISTENERS = 3
"""A job's session has two from `queues/session.py`, and every session one from `wakeups.py`."""
_STATEMENT_EVENTS = ("before_execute", "after_execute", "before_cursor_execute", "after_cursor_execute")


def is_the_applications(listener: object) -> bool:
    if not (getattr(listener, "__module__", None) or "").startswith(("sqlalchemy.", "deadpool.")):
        return True
    if not (isinstance(listener, FunctionType) and listener.__closure__) or "create_engine" in listener.__qualname__:
        return False
    # For `named=True` or `once=True`, SQLAlchemy wraps the application's function in one of its own.
    inside = inspect.getclosurevars(listener).nonlocals.values()
    return any(isinstance(each, FunctionType) and is_the_applications(each) for each in inside)


def hear_of_flush_or_commit(session: Session) -> bool:
    events = session.dispatch
    return any(_FLUSH_EVENTS(events)) or len(events.before_commit) + len(events.after_commit) > _OUR_COMMIT_LISTENERS


def would_miss_a_write(engine: Engine, coordination: Engine) -> bool:
    """Whether the application listens to this engine for anything that a write on coordination's would not tell it."""
    found = [*_of(engine, "engine_connect", "begin", "commit"), *_of(engine.pool, "checkout", "checkin", "reset")]
    # Listeners on the Engine class, as monitoring adds them, hear of coordination's statements too.
    found += set(_of(engine, *_STATEMENT_EVENTS)) - set(_of(coordination, *_STATEMENT_EVENTS))
    if engine.dialect is not coordination.dialect:
        found += [*_of(engine.pool, "connect"), *_of(engine.dialect, "do_connect")]
    return any(map(is_the_applications, found))


def _of(target: Any, *events: str) -> Iterable[object]:
    return (listener for name in events for listener in getattr(target.dispatch, name))
