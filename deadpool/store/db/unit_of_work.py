"""A session's objects and what it would flush, through SQLAlchemy's private names.

The public `add`, `expunge_all`, `new`, `dirty`, `deleted` and `history` each cost a good part of a quick attempt.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from sqlalchemy import Dialect
from sqlalchemy.orm import InstanceState, Session
from sqlalchemy.orm.attributes import instance_state


class Unflushed(NamedTuple):
    modified: Collection[InstanceState[Any]]
    added: Collection[InstanceState[Any]]
    """In the order in which they were."""
    deleted: Collection[InstanceState[Any]]


def attach(session: Session, rows: Collection[object]) -> None:
    """`add_all`, for objects that have just been loaded, together with all that they refer to."""
    events, identity_map = session.dispatch, session.identity_map
    if identity_map._dict or events.before_attach or events.after_attach or events.detached_to_persistent:
        session.add_all(rows)
        return
    session._autobegin_t()
    for row in rows:
        state = instance_state(row)
        # The object is still in another session, or a `load` listener has edited it or made it transient.
        if state.modified or state.session_id or not state.key:
            session.add(row)
        else:
            identity_map._add_unpresent(state, state.key)
            state.session_id = session.hash_key


def detach_all(session: Session) -> None:
    """Remove every object from the session, as `expunge_all` does, but without building a new identity map."""
    if session._new or session._deleted or session.dispatch.persistent_to_detached:
        session.expunge_all()
        return
    states = session.identity_map._dict
    for state in list(states.values()):
        # `_row` keeps the object alive. If another thread collected it now, SQLAlchemy would detach it a second time.
        if (_row := state.obj()) is not None:
            state.session_id = state._strong_obj = None
            del state._instance_dict
    states.clear()
    session.identity_map._modified.clear()


def is_clean(session: Session) -> bool:
    return not (session.identity_map._modified or session._new or session._deleted)


def unflushed(session: Session) -> Unflushed:
    return Unflushed(session.identity_map._modified, session._new, session._deleted)


def values_before(state: InstanceState[Any]) -> Mapping[str, Any]:
    """For each attribute that has been set, what it held before."""
    return state.committed_state


def references_to_new_row(state: InstanceState[Any]) -> int:
    """How many times SQLAlchemy itself refers to an object that has been added to a session."""
    return 1 + (state._strong_obj is not None)


def has_own_json_serializer(dialect: Dialect) -> bool:
    return getattr(dialect, "_json_serializer", None) is not None
