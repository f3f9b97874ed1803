"""What the suites share: each trial gets a process and a database of its own, and trials are interleaved."""

import multiprocessing
import os
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor

from sqlalchemy import Column, Integer, MetaData, Table, create_engine, insert, literal, select, true

from tests.support.app import Base
from tests.support.databases import SERVERS, fresh_database

ROUNDS = int(os.environ.get("ROUNDS", "3"))
KINDS = ["sqlite", *(kind for kind, variable in SERVERS.items() if os.environ.get(variable))]
SPAWN = multiprocessing.get_context("spawn")
numbers = Table("numbers", MetaData(), Column("n", Integer, primary_key=True, autoincrement=False))


def trial(kind, measure, *arguments):
    """`measure(url, *arguments)`, in a new process and on a new database."""
    with tempfile.TemporaryDirectory() as folder, fresh_database(kind, folder) as url:
        return apart(measure, url, *arguments)


def apart(function, *arguments):
    with ProcessPoolExecutor(1, mp_context=SPAWN) as process:
        return process.submit(function, *arguments).result()


def medians(trials, rounds=ROUNDS):
    """Run every trial once in each round, and give each one's median."""
    results = {name: [] for name in trials}
    for _ in range(rounds):
        for name, arguments in trials.items():
            results[name].append(trial(*arguments))
    return {name: statistics.median(values) for name, values in results.items()}


def percentile(values, share):
    return sorted(values)[int(share * (len(values) - 1))]


def application(url):
    """An engine on the test application's tables."""
    engine = create_engine(url)
    Base.metadata.create_all(engine)
    numbers.create(engine)
    with engine.begin() as connection:
        connection.execute(insert(numbers), [{"n": n} for n in range(1000)])
    return engine


class Modulo(int):
    """As a column's value: the row's number modulo this."""


def fill(engine, model, count, **columns):
    """Insert whole thousands of rows inside the database."""
    thousands = select(numbers).where(numbers.c.n < count // 1000).subquery()
    number, table = thousands.c.n * 1000 + numbers.c.n, model.__table__
    values = {
        name: number % int(value) if isinstance(value, Modulo) else literal(value, table.c[name].type)
        for name, value in (({"note": "a note"} if "note" in table.c else {}) | columns).items()
    }
    with engine.begin() as connection:
        connection.execute(
            insert(table).from_select(
                list(values), select(*values.values()).select_from(thousands.join(numbers, true()))
            )
        )


def analyze(engine, table=None):
    statement = f"ANALYZE TABLE {table}" if engine.name == "mysql" else "ANALYZE"
    with engine.begin() as connection:
        connection.exec_driver_sql(statement)
