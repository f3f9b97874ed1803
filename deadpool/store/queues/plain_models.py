"""Builds the application's objects from their columns' values, where the result is the same as a query's.

A query builds all its objects at once, which keeps the garbage collector busy. These are built as attempts start.
"""

import functools
import math
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from sqlalchemy import ColumnElement
from sqlalchemy.orm import Mapper, Session
from sqlalchemy.orm.attributes import instance_dict, instance_state

from deadpool.model.intent import id_column, job_columns

_LAZY = ("select", True, "raise", "raise_on_sql", "dynamic", "write_only")
"""The kinds of relationship for which a query does nothing."""
QUICK_SUCCESSION = 0.2
"""The most seconds between two claims of a job whose batches are quick."""


class PlainModel:
    """A mapped class whose objects hold only columns of their one table. The `known` attributes are not read."""

    def __init__(self, mapper: Mapper[Any], known: Collection[str]) -> None:
        read = [each for each in mapper.column_attrs if not each.deferred and each.key not in known]
        self.columns, self._keys = [each.columns[0] for each in read], [each.key for each in read]
        self._new_instance: Callable[[], object] = mapper.class_manager.new_instance
        self._identity_class = mapper.identity_key_from_primary_key(())[0]
        (self._primary_key,) = self.positions_of(mapper.primary_key)

    def positions_of(self, columns: Sequence[ColumnElement[Any]]) -> list[int]:
        names = [each.name for each in self.columns]
        return [names.index(each.name) for each in columns]

    def build(self, values: Sequence[Any], known: Mapping[str, Any]) -> object:
        """The detached object that has these values of `columns`, and of the known attributes."""
        attributes = instance_dict(row := self._new_instance())
        attributes.update(zip(self._keys, values))  # noqa: B905 - naming `strict` slows zip down.
        attributes.update(known)
        instance_state(row).key = self._identity_class, (values[self._primary_key],), None
        return row


class RecentObjects:
    """Keeps the objects of a quick job's last batches, so that one is freed for each that is built.

    The garbage collector runs when some hundreds more objects have been made than freed, which each batch would cause.
    """

    def __init__(self) -> None:
        self.kept: deque[object] = deque(maxlen=0)
        self._claimed_at = -math.inf

    def note_claim(self, rows: int, now: float) -> None:
        """Keep as many objects as this claim has rows, unless the job is slow: its objects may then be large."""
        most = rows if now - self._claimed_at < QUICK_SUCCESSION else 0
        if most != self.kept.maxlen:
            self.kept = deque(maxlen=most)
        self._claimed_at = now

    def clear(self) -> None:
        self.kept = deque(maxlen=0)


def plain_model(mapper: Mapper[Any], known: tuple[str, ...] = ()) -> PlainModel | None:
    """None if a query would do more for this class, or if the application listens to queries or to what they load."""
    events = _session().dispatch
    if mapper.class_manager.dispatch.load or events.do_orm_execute or events.loaded_as_persistent:
        return None
    if any(each.lazy not in _LAZY for each in mapper.relationships):
        return None
    return _unless_mapped_specially(mapper, known)


@functools.cache
def _session() -> Session:
    """An unused session, whose listeners are those that the application has given to all sessions."""
    return Session()


@functools.lru_cache
def _unless_mapped_specially(mapper: Mapper[Any], known: tuple[str, ...]) -> PlainModel | None:
    """None for inheritance, a composite key, a SQL expression, or a job_* column that is deferred or redeclared."""
    table, loaded = mapper.local_table, {each.key: each.columns[0] for each in mapper.column_attrs if not each.deferred}
    if mapper.persist_selectable is not table or mapper.polymorphic_on is not None or len(mapper.primary_key) > 1:
        return None
    if {getattr(each, "table", None) for each in loaded.values()} != {table}:
        return None
    types = {key: type(column.type) for key, column in loaded.items()}
    has_our_columns = all(types.get(each.name) is type(each.type) for each in job_columns())
    has_its_key = {id_column(mapper), *mapper.primary_key} <= set(loaded.values())
    return PlainModel(mapper, known) if has_our_columns and has_its_key else None
