"""Checks that jobs will reach the database as their worker does: before it starts, and again in each child."""

import asyncio
import logging
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

from sqlalchemy import Connection, Engine
from sqlalchemy.exc import DBAPIError

from deadpool.model.errors import SetupError
from deadpool.model.spec import Spec
from deadpool.model.text import headline
from deadpool.store.db.database import Database
from deadpool.store.db.engines import HookFailed, connecting
from deadpool.store.db.greenlets import greenlet_spawn
from deadpool.store.db.recipes import CONNECT_ARGUMENT, EngineRecipe
from deadpool.store.dialects import DIALECTS

log = logging.getLogger("deadpool")
Location = list[tuple[object, ...]]
"""Which data a connection leads to: its database, role and search path."""
LONGEST_WAIT = 15.0


def check_engines(database: Database, specs: Collection[Spec]) -> list[str]:
    """Raise if an Engine cannot serve these jobs, and return warnings."""
    warnings, async_engine = [], database.async_engine.sync_engine if database.async_engine else None
    if async_engine and async_engine.url.query and any(spec.is_async for spec in specs):
        _location_if_reachable(async_engine)  # For the options in its URL that its driver does not take.
    isolated = [spec for spec in specs if spec.isolation == "process"]
    if isolated and not database.owns_engine:
        warnings += _check_carried_over(database, database.application, isolated[0])
    if async_engine and (awaiting := [spec for spec in isolated if spec.is_async]):
        warnings += _check_carried_over(database, async_engine, awaiting[0])
    return warnings


def build_in_child(recipe: EngineRecipe, workers_location: Location | None) -> Engine:
    """Build the Engine, and raise unless it leads where the worker's does.

    A listener may depend on something that only the worker's process has set up. The child then does without them.
    """
    engine = recipe.build()
    if workers_location is None:
        return engine
    try:
        location = _location(engine)
    except Exception as error:
        if isinstance(error, DBAPIError) and not isinstance(error, HookFailed):
            return engine  # An outage, which the attempt will wait for.
        log.warning(
            "an isolated job's process does without the Engine's listeners, since one raised %s", headline(error)
        )
        location = _location(engine := recipe.without_listeners().build())
    if location != workers_location:
        raise SetupError(f"its Engine leads to {location} and not to {workers_location}; set that up on import")
    return engine


def _check_carried_over(database: Database, engine: Engine, spec: Spec) -> list[str]:
    recipe = EngineRecipe.of(engine)
    left_out = " and ".join(map(str, recipe.left_out))
    cause = f"the Engine's {left_out} cannot be pickled" if left_out else "the Engine cannot be rebuilt in full"
    problem = f'{spec.name} has isolation = "process", but {cause}'
    fix = 'use a plain function at module level in its place, put the setting in the URL, or set isolation = "thread"'
    # It may be what turns TLS on, whose absence the comparison below would not show.
    if any(part.kind == CONNECT_ARGUMENT for part in recipe.left_out):
        raise SetupError(f"{problem}; set it in a do_connect listener at module level, or in the URL")
    if (ours := _location_if_reachable(engine)) is not None:
        try:
            theirs = _location(recipe.build())
        except Exception as error:
            raise SetupError(f"{problem}, so its process could not connect ({headline(error)}); {fix}") from error
        if theirs != ours:
            raise SetupError(f"{problem}, so its process would reach {theirs} and not {ours}; {fix}")
        database.locations[engine] = ours
    return [f"{problem}, so its process connects without that; {fix}"] if left_out else []


def _location_if_reachable(engine: Engine) -> Location | None:
    try:
        return _location(engine)
    except SetupError:
        raise
    except Exception:
        return None  # An outage, or a listener that works only inside a job. Neither is a reason not to start.


def _location(engine: Engine) -> Location:
    def ask() -> Location:
        with connecting(engine):
            raw = engine.pool.recreate().connect()
        try:
            connection = Connection(engine, raw)
            return [tuple(row) for row in connection.exec_driver_sql(DIALECTS[engine.dialect.name].location_query)]
        finally:
            if raw.is_valid:
                raw.invalidate()

    if not engine.dialect.is_async:
        return ask()
    with ThreadPoolExecutor(1) as thread:  # The caller's own thread may be running an event loop.
        return thread.submit(asyncio.run, asyncio.wait_for(greenlet_spawn(ask), LONGEST_WAIT)).result()
