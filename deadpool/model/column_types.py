"""Column types that mean the same on every database."""

import functools
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import ColumnElement, DateTime, Dialect, Enum, Integer, String, Text, TypeDecorator, Uuid, type_coerce
from sqlalchemy.dialects import mysql, postgresql
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement
from sqlalchemy.types import TypeEngine, UserDefinedType

MYSQL = ("mysql", "mariadb")
# Times compare as text on SQLite, so this has the six decimals that SQLAlchemy writes.
SQLITE_FORMAT = "%Y-%m-%d %H:%M:%f000"
EARLIEST, LATEST = datetime(1, 1, 3, tzinfo=UTC), datetime(9999, 12, 29, tzinfo=UTC)


class _Instant(TypeDecorator[datetime]):
    # Alembic writes a type into a migration by its module and repr. These two classes pass for the plain
    # types that they are stored as, so a generated migration runs as it is and never imports our internals.
    __module__ = "sqlalchemy.types"
    impl: Any = DateTime(timezone=True)
    cache_ok = True

    def __repr__(self) -> str:
        return repr(self.impl)

    def __reduce__(self) -> tuple[Any, ...]:
        return instant, ()

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        if value is None:
            return None
        if not isinstance(value, datetime) or value.utcoffset() is None:
            raise ValueError(f"{value!r} is naive or no datetime; give it a time zone, as in datetime.now(UTC)")
        # SQLite and MySQL drop the offset without converting, so it must be zero.
        return value.astimezone(UTC)

    def result_processor(self, dialect: Dialect, coltype: object) -> Callable[[Any], datetime | None]:
        # In place of process_result_value, at a third of its cost: every row that is worked has four of these.
        if dialect.name == "sqlite":
            return _from_text
        return _from_naive if dialect.name in MYSQL else _from_aware


# A claimed row's due time is read four times, and all the rows of one claim have the same lease.
@functools.lru_cache(maxsize=4096)
def _from_text(value: str | None) -> datetime | None:
    if value is None:
        return None
    parsed = datetime.fromisoformat(value + "Z" if len(value) == 26 and value[19] == "." else value)
    return parsed.astimezone(UTC) if parsed.tzinfo else parsed.replace(tzinfo=UTC)


def _from_naive(value: datetime | None) -> datetime | None:
    return value and value.replace(tzinfo=UTC)


def _from_aware(value: datetime | None) -> datetime | None:
    return value and value.astimezone(UTC)


class _MysqlInstant(_Instant):
    __module__ = "sqlalchemy.dialects.mysql"
    impl = mysql.DATETIME(fsp=6)
    cache_ok = True


def instant() -> TypeEngine[datetime]:
    """An aware datetime, stored as UTC with microseconds."""
    return _Instant().with_variant(_MysqlInstant(), *MYSQL)


def exact_text(length: int) -> TypeEngine[str]:
    """Short text in which letter case matters."""
    return String(length).with_variant(mysql.VARCHAR(length, charset="utf8mb4", collation="utf8mb4_bin"), *MYSQL)


def any_text() -> TypeEngine[str]:
    """Long text that takes every character, whatever the table's own character set."""
    return Text().with_variant(mysql.MEDIUMTEXT(charset="utf8mb4", collation="utf8mb4_bin"), *MYSQL)


class DatabaseNow(FunctionElement[datetime]):
    """The database's clock, in the form that `instant` stores."""

    type = instant()
    inherit_cache = True


@compiles(DatabaseNow)
def _now(element: DatabaseNow, compiler: SQLCompiler, **options: Any) -> str:
    if compiler.dialect.name == "sqlite":
        return f"(strftime('{SQLITE_FORMAT}', 'now'))"
    return "(utc_timestamp(6))" if compiler.dialect.name in MYSQL else "statement_timestamp()"


class Clamped(FunctionElement[datetime]):
    """A time, brought within what Python can hold in any zone.

    Applications write 'infinity' for never, and '-infinity', year 1 or MySQL's zero date for at once.
    """

    type = instant()
    inherit_cache = True


@compiles(Clamped)
def _clamped(element: Clamped, compiler: SQLCompiler, **options: Any) -> str:
    time = compiler.process(element.clauses, **options)
    zone = "Z" if compiler.dialect.name == "postgresql" else ""
    earliest, latest = (f"'{at.date().isoformat()} 00:00:00.000000{zone}'" for at in (EARLIEST, LATEST))
    too_early, too_late = f"{time} < {earliest}", f"{time} > {latest}"
    if compiler.dialect.name == "sqlite":  # What is no time at all must not pass for one.
        too_early, too_late = f"{time} BETWEEN '0000-' AND {earliest}", f"{time} BETWEEN {latest} AND '9999-13'"
    elif compiler.dialect.name in MYSQL:
        too_early += f" OR month({time}) = 0 OR dayofmonth({time}) = 0"
        earliest, latest = f"TIMESTAMP {earliest}", f"TIMESTAMP {latest}"
    return f"CASE WHEN {too_early} THEN {earliest} WHEN {too_late} THEN {latest} ELSE {time} END"


class Earliest(FunctionElement[datetime]):
    """`EARLIEST` as a time. MySQL would take a parameter for text, and with it the whole column of a UNION."""

    type = instant()
    inherit_cache = True


@compiles(Earliest)
def _earliest(element: Earliest, compiler: SQLCompiler, **options: Any) -> str:
    text = f"{EARLIEST.date().isoformat()} 00:00:00.000000"
    if compiler.dialect.name == "postgresql":
        return f"TIMESTAMPTZ '{text}Z'"
    return f"TIMESTAMP '{text}'" if compiler.dialect.name in MYSQL else f"'{text}'"


class Rare(FunctionElement[Any]):
    """A condition that few rows meet. Unless it is told so, SQLite may scan the whole table after an ANALYZE."""

    inherit_cache = True


@compiles(Rare)
def _rare(element: Rare, compiler: SQLCompiler, **options: Any) -> str:
    condition = compiler.process(element.clauses, **options)
    return f"likelihood({condition}, 0.0001)" if compiler.dialect.name == "sqlite" else condition


class AsStored(UserDefinedType[Any]):
    """A column's values as the driver gives and takes them, past the conversions of the column's own type."""

    cache_ok = True

    def result_processor(self, dialect: Dialect, coltype: object) -> Callable[[Any], Any]:
        return lambda value: bytes(value) if isinstance(value, memoryview | bytearray) else value


class IfReadable(UserDefinedType[Any]):
    """Reads as a column's own type does, but gives None for a value that it refuses, which so fails no other row."""

    cache_ok = True

    def __init__(self, own: TypeEngine[Any]) -> None:
        self.own = own

    def result_processor(self, dialect: Dialect, coltype: object) -> Callable[[Any], Any] | None:
        if (convert := self.own.dialect_impl(dialect).result_processor(dialect, coltype)) is None:
            return None

        def read(value: object) -> object:
            with suppress(Exception):
                return convert(value)
            return None

        return read


def _variants(type_: TypeEngine[Any]) -> list[TypeEngine[Any]]:
    return [type_, *type_._variant_mapping.values()]  # SQLAlchemy has no public way to ask for them.


def is_built_in(type_: TypeEngine[Any]) -> bool:
    """Whether this is one of SQLAlchemy's own types, or `instant`, on every database."""
    return all(type(each).__module__.startswith("sqlalchemy.") for each in _variants(type_))


@functools.lru_cache
def is_plain(type_: TypeEngine[Any]) -> bool:
    """Whether this is one of SQLAlchemy's own types for integers, text or native UUIDs, on every database."""
    variants = _variants(type_)
    if not is_built_in(type_) or any(isinstance(each, Enum) for each in variants):
        return False
    alike = any(all(isinstance(each, family) for each in variants) for family in (Integer, String, Uuid))
    return alike and getattr(type_, "native_uuid", True)


def may_ignore_case(type_: TypeEngine[Any], backend: str) -> bool:
    """Whether, on this database, it is citext or names a collation that is not binary."""
    there = type_._variant_mapping.get(backend, type_)
    return isinstance(there, postgresql.CITEXT) or getattr(there, "collation", None) not in (None, "C", "BINARY")


def as_stored(type_: TypeEngine[Any], value: object, dialect: Dialect) -> object:
    """The value as a column of this type sends it to the driver."""
    convert = type_.dialect_impl(dialect).bind_processor(dialect)
    stored = convert(value) if convert else value
    # Drivers wrap bytes in objects of their own, which neither compare nor print as their contents.
    if type(stored).__name__ == "Binary":
        stored = getattr(stored, "adapted", getattr(stored, "obj", stored))
    return bytes(stored) if isinstance(stored, memoryview | bytearray) else stored


def as_it_is_stored(column: ColumnElement[Any]) -> ColumnElement[Any]:
    """The column, for comparing its values: a type need not convert a value back to the one that it read."""
    return column if is_plain(column.type) else type_coerce(column, AsStored())
