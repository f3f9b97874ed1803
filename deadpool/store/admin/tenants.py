"""Tenants as somebody names them, which may be as typed on a command line, and as they are shown."""

import operator
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import date
from decimal import Decimal
from typing import Any

from sqlalchemy import BigInteger, ColumnElement, Enum, TypeDecorator, literal, select

from deadpool.model.column_types import is_plain
from deadpool.model.errors import Refused
from deadpool.model.listing import ALL_TENANTS
from deadpool.model.text import value_text
from deadpool.store.db.transaction import Transaction
from deadpool.store.queues.lookup import as_plain
from deadpool.store.queues.queue import Queue

MOST_LISTED = 1000
_READINGS: list[Callable[[str], object]] = [
    *(str, int, uuid.UUID, date.fromisoformat, Decimal, bytes.fromhex),
    lambda text: {"true": True, "false": False}[text.lower()],
]


def read_tenant(queue: Queue, given: object) -> Any:
    """The value of the tenant column that somebody means. None is the NULL tenant."""
    if (column := queue.tenant_column) is None:
        raise Refused(f"{queue.spec.name} has no tenants; only an IntentJob whose model has __tenant__ does")
    if given is None:
        return None
    if isinstance(given, str) and given != given.strip() and not _has_rows(queue, given):
        given = given.strip()
    tenant = as_plain(column, given) if is_plain(column.type) else _as_converted(queue, given)
    if tenant is None:
        raise Refused(f"{given!r} cannot be a tenant of {queue.spec.name}, whose {column.key} is {column.type!r}")
    return tenant


def held(transaction: Transaction, queue: Queue) -> tuple[Any, ...]:
    if (column := queue.tenant_column) is None:
        return ()
    stored = queue.holds.stored_tenants(transaction, MOST_LISTED)
    if is_plain(column.type):
        return tuple(None if each is None else as_plain(column, each) for each in stored)
    if isinstance(column.type, TypeDecorator):
        return tuple(_from_stored(queue, each) for each in stored)
    # JSON has kept a date or a decimal as its text.
    return tuple(_as_converted(queue, each) if isinstance(each, str) else _from_stored(queue, each) for each in stored)


def conditions(queue: Queue, tenant: object) -> list[ColumnElement[bool]]:
    """The conditions for the rows of a tenant that `read_tenant` has given, or for `ALL_TENANTS`."""
    if tenant is ALL_TENANTS:
        return []
    column, exactly = queue.table.split_by, queue.table.dialect.exactly
    assert column is not None and queue.tenant_column is not None
    if tenant is None:
        return [column.is_(None)]
    is_number = is_plain(queue.tenant_column.type) and isinstance(tenant, int)
    value = literal(queue.stored_tenant(tenant), BigInteger if is_number else column.type)
    return list(map(operator.eq, exactly(column), exactly(value)))


def _has_rows(queue: Queue, text: str) -> bool:
    """Whether the spaces round this text are part of a tenant's name, and not a slip of the hand."""
    column = queue.tenant_column
    if column is None or not is_plain(column.type) or as_plain(column, text) != text:
        return False
    row = select(queue.table.id).where(*conditions(queue, text)).limit(1)
    return queue.database.read(lambda transaction: transaction.execute(row).first()) is not None


def _as_converted(queue: Queue, given: object) -> Any:
    """For a type that converts its values: the value that is shown as this text, or that is stored as it."""
    assert queue.tenant_column is not None
    type_ = queue.tenant_column.type
    if not isinstance(given, str):
        return _round_trip(queue, given)
    if isinstance(type_, Enum):
        members = [_from_stored(queue, each) for each in type_.enums]
        names = [
            {text, str(each), str(getattr(each, "value", each)), value_text(each)}
            for text, each in zip(type_.enums, members, strict=True)
        ]
        exact = [each for each, known in zip(members, names, strict=True) if given in known]
        alike = [each for each, known in zip(members, names, strict=True) if given.lower() in map(str.lower, known)]
        return found[0] if len(found := exact or alike) == 1 else None
    for read in _READINGS:
        with suppress(ValueError, KeyError, ArithmeticError):
            if (value := _round_trip(queue, read(given))) is not None:
                return value
    converted = _from_stored(queue, int(given) if given.isdecimal() else given)
    return None if isinstance(converted, str | int) else converted


def _round_trip(queue: Queue, value: object) -> Any:
    """The value as a row would give it back, or None if the column's type does not take it."""
    assert queue.tenant_column is not None
    type_ = queue.tenant_column.type
    with suppress(NotImplementedError):
        # A driver may take any text for a date or a number, and leave it to the server to refuse it.
        if not isinstance(type_, TypeDecorator | Enum) and not isinstance(value, type_.python_type):
            return None
    with suppress(Exception):
        stored = queue.stored_tenant(value)
        return _from_stored(queue, stored) if isinstance(value, str) else value
    return None


def _from_stored(queue: Queue, stored: object) -> Any:
    assert queue.tenant_column is not None
    dialect = queue.database.application.dialect
    with suppress(Exception):
        if convert := queue.tenant_column.type.dialect_impl(dialect).result_processor(dialect, None):
            return convert(stored)
    return stored
