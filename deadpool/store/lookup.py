"""Finding one job's rows, and one of them by the id that somebody gave."""

import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, ColumnElement, Uuid, func, literal, select, type_coerce
from sqlalchemy.exc import DBAPIError, StatementError

from deadpool.model.columns import AsStored, is_plain
from deadpool.model.errors import NotFound
from deadpool.model.spec import Spec
from deadpool.store.database import Database
from deadpool.store.link import Link, Query, Record, shared_key
from deadpool.store.queue import Queue, queue_of
from deadpool.store.tables import ledger


def scope_of(spec: Spec) -> list[ColumnElement[bool]]:
    """What narrows a queue's rows to this job's."""
    return [] if spec.model else [ledger.c.job == spec.name]


class RowId(NamedTuple):
    """An id as somebody gave it, and what `find` is to compare keys with."""

    given: object
    key: Any


def read_id(database: Database, spec: Spec, id: object) -> RowId:
    """Which row somebody means by `id`, which may be as it was typed on a command line."""
    column = queue_of(spec, database.dialect).key
    key = _as_plain(column, id) if is_plain(column.type) else _search(database, column, id)
    if key is None:
        raise _not_found(spec, id)
    return RowId(id, key)


def find(link: Link, spec: Spec, rows: Query, id: RowId) -> Record:
    """The job's row with this id."""
    queue = queue_of(spec, link.dialect)
    column = queue.key if is_plain(queue.key.type) else type_coerce(queue.key, AsStored())
    found = link.execute(rows.where(column == id.key, *scope_of(spec)).limit(2)).all()
    if len(found) > 1:
        raise shared_key(queue.table.name, [id.given])
    if not found:
        raise _not_found(spec, id.given)
    return found[0]


def refuse_shared_keys(link: Link, queue: Queue, keys: Sequence[object]) -> None:
    """Raise if one of these keys belongs to several rows, since the ORM could then load or delete the wrong one."""
    shared = select(queue.key).where(queue.keys).group_by(queue.key).having(func.count() > 1)
    if found := link.execute(shared, {"dp_keys": keys}).scalars().all():
        raise shared_key(queue.table.name, found[:1])


def _not_found(spec: Spec, id: object) -> NotFound:
    return NotFound(f"{spec.name} has no row with the id {id!r}")


def _as_plain(column: ColumnElement[Any], id: object) -> Any:
    """None if no row could have this id."""
    try:
        if isinstance(column.type, Uuid):
            parsed = uuid.UUID(str(id).strip())
            return parsed if column.type.as_uuid else str(parsed)
        if column.type.python_type is int:
            return literal(number, BigInteger) if abs(number := int(str(id))) < 2**63 else None
    except ValueError:
        return None
    return None if "\0" in str(id) else str(id)


def _search(database: Database, column: ColumnElement[Any], id: object) -> Any:
    """For a type that converts its values: try each reading of the id as one of those, and then as a stored one."""
    stored, text = type_coerce(column, AsStored()), str(id).strip()
    readings = [id, text]
    for read in (int, uuid.UUID):
        with suppress(ValueError):
            readings.append(read(text))
    as_stored = [
        *readings[1:],
        *(form for each in readings if isinstance(each, uuid.UUID) for form in (each.hex, each.bytes)),
    ]
    for compared, values in ((column, readings), (stored, as_stored)):
        for value in values:
            query = select(column, stored.label("dp_stored")).where(compared == literal(value, compared.type))
            try:
                row = database.read(lambda link, query=query: link.execute(query).first())  # type: ignore[misc]
            except StatementError as error:
                if isinstance(error, DBAPIError) and database.is_passing(error):
                    raise
                continue  # The type, or the database, does not take this reading.
            except OverflowError:
                continue
            # MySQL finds a number equal to any text that starts with it, so the row itself must bear the match out.
            if row and (row[0] == value or str(row[0]).lower() == text.lower() or _is_stored_form(row, value)):
                return literal(row[1], AsStored())
    return None


def _is_stored_form(row: Record, value: object) -> bool:
    """Whether `value` is how the key is stored, and could not be taken for another row's key."""
    key, stored = row
    return bool(stored == value) and type(key) is not type(stored)
