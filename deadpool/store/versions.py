"""Keeps our own writes to a claimed row from looking like someone's edit to the application's version counter."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import inspect, select
from sqlalchemy.orm import InstanceState, Session
from sqlalchemy.orm.attributes import set_committed_value

from deadpool.model.intent import job_columns
from deadpool.store.queue import Claim, Queue

_OURS = frozenset(column.name for column in job_columns())


def is_kept_by_server(queue: Queue) -> bool:
    """Whether the database raises the rows' `version_id_col`, and so does that whenever a lease is renewed."""
    mapper = queue.mapper
    if mapper is None or mapper.version_id_col is None:
        return False
    return mapper.version_id_generator is False or getattr(mapper.version_id_col, "server_onupdate", None) is not None


def catch_up(session: Session, queue: Queue, claims: Sequence[Claim], *, checkpointed: bool) -> None:
    """Before a flush, lock the rows that it will write, and take on the version of those that only we have changed."""
    assert queue.mapper is not None and queue.mapper.version_id_col is not None
    mapper, version, deleted = queue.mapper, queue.mapper.version_id_col, session.deleted
    states = {claim.key: inspect(claim.row) for claim in claims if claim.row is not None}
    states = {
        key: state for key, state in states.items() if state.persistent and (state.modified or state.obj() in deleted)
    }
    if not states:
        return
    compared = {
        name: column
        for name, column in queue.mapper.columns.items()
        if getattr(column, "table", None) in mapper.tables and column.name not in _OURS and column is not version
        if column.server_onupdate is None and column.onupdate is None
    }
    stored = select(queue.key, version, queue.c.job_lease_until, *(each.label(None) for each in compared.values()))
    stored = stored.select_from(mapper.persist_selectable).where(queue.keys).with_for_update(key_share=True)
    for key, number, lease_until, *values in session.connection().execute(stored, {"dp_keys": list(states)}):
        state = states[key]
        renewed = checkpointed or _loaded(state, "job_lease_until") != [lease_until]
        edited = any(
            not column.type.compare_values(before, value)
            for (name, column), value in zip(compared.items(), values, strict=True)
            for before in _loaded(state, name)
        )
        if renewed and not edited:
            set_committed_value(state.obj(), mapper.get_property_by_column(version).key, number)
            set_committed_value(state.obj(), "job_lease_until", lease_until)


def _loaded(state: InstanceState[Any], name: str) -> list[Any]:
    """The value that the attribute was loaded with, in a list that is empty if that is not known."""
    history = state.attrs[name].history
    return list(history.unchanged or history.deleted)
