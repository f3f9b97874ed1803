"""Checks, before a worker starts, that its jobs will be able to reach the database as it does."""

import asyncio
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

from sqlalchemy import Engine

from deadpool.model.errors import SetupError
from deadpool.model.spec import Spec
from deadpool.model.text import headline
from deadpool.store import bridge
from deadpool.store.database import Database
from deadpool.store.engines import connecting, unpooled
from deadpool.store.recipes import CONNECT_ARGUMENT, EngineRecipe


def check_engines(database: Database, specs: Collection[Spec]) -> list[str]:
    """Raise if an Engine cannot serve these jobs, and return warnings."""
    warnings, async_engine = [], database.async_engine and database.async_engine.sync_engine
    if async_engine and async_engine.url.query and any(spec.is_async for spec in specs):
        _location_if_reachable(database, async_engine)  # For the options in its URL that its driver does not take.
    isolated = [spec for spec in specs if spec.isolation == "process"]
    if isolated and not database.owns_engine:
        warnings += _check_carried_over(database, database.application, isolated[0])
    if async_engine and (awaiting := [spec for spec in isolated if spec.is_async]):
        warnings += _check_carried_over(database, async_engine, awaiting[0])
    return warnings


def _check_carried_over(database: Database, engine: Engine, spec: Spec) -> list[str]:
    recipe = EngineRecipe.of(engine)
    left_out = " and ".join(f"{kind} {name}" for kind, name in recipe.left_out)
    cause = f"the Engine's {left_out} cannot be pickled" if left_out else "the Engine cannot be rebuilt in full"
    problem = f'{spec.name} has isolation = "process", but {cause}'
    fix = 'use a function at module level in its place, put the setting in the URL, or set isolation = "thread"'
    # It may be what turns TLS on, which nothing below would miss.
    if any(kind == CONNECT_ARGUMENT for kind, _ in recipe.left_out):
        raise SetupError(f"{problem}; set it in a do_connect listener at module level, or in the URL")
    if (ours := _location_if_reachable(database, engine)) is not None:
        try:
            theirs = _location(database, recipe.build())
        except Exception as error:
            raise SetupError(f"{problem}, so its process could not connect ({headline(error)}); {fix}") from error
        if theirs != ours:
            raise SetupError(f"{problem}, so its process would reach {theirs} and not {ours}; {fix}")
    return [f"{problem}, so its process connects without that; {fix}"] if left_out else []


def _location_if_reachable(database: Database, engine: Engine) -> list[tuple[object, ...]] | None:
    try:
        return _location(database, engine)
    except SetupError:
        raise
    except Exception:
        return None  # An outage, or a listener that works only inside a job. Neither is a reason not to start.


def _location(database: Database, engine: Engine) -> list[tuple[object, ...]]:
    """Which data a new connection of this engine leads to."""

    def ask() -> list[tuple[object, ...]]:
        with connecting(engine):
            connection = unpooled(engine).connect()
        with connection:
            try:
                return [tuple(row) for row in connection.exec_driver_sql(database.dialect.location)]
            finally:
                connection.invalidate()

    if not engine.dialect.is_async:
        return ask()
    with ThreadPoolExecutor(1) as thread:  # The caller's own thread may be running an event loop.
        return thread.submit(asyncio.run, asyncio.wait_for(bridge.greenlet_spawn(ask), database.patience)).result()
