"""Carrying the application's Engine over to a child process, which must reach the same data in the same way."""

import inspect
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import cloudpickle
from sqlalchemy import URL, Engine, event

from deadpool.store.dialects import DIALECTS
from deadpool.store.engines import open_async_engine, open_engine

# The events at which an application sets a connection up, or undoes that.
_POOL_EVENTS = ("first_connect", "connect", "checkout", "reset", "checkin")
_ENGINE_EVENTS = ("engine_connect", "begin")
_DIALECT_ARGUMENTS = ("json_serializer", "json_deserializer", "client_encoding", "native_inet_types", "native_datetime")
ARGUMENT, CONNECT_ARGUMENT, OPTION, LISTENER = "argument", "connect argument", "execution option", "listener for"


@dataclass(frozen=True)
class EngineRecipe:
    """An Engine's URL and its pickled settings. `left_out` has the kind and name of those that would not pickle."""

    url: URL
    is_async: bool = False
    settings: tuple[bytes, ...] = ()
    left_out: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, engine: Engine) -> "EngineRecipe":
        settings, left_out = [], []
        for kind, name, value in _settings(engine):
            try:
                # Unlike pickle, it takes lambdas, and functions that are defined inside others.
                settings.append(cloudpickle.dumps((kind, name, value)))
            except Exception:
                left_out.append((kind, name))
        url = engine.url.set(drivername=f"{engine.url.get_backend_name()}+{engine.driver}")
        return cls(url, engine.dialect.is_async, tuple(settings), tuple(left_out))

    def build(self) -> Engine:
        """A new Engine. For an async driver, it is the one that an AsyncEngine wraps."""
        settings = [pickle.loads(each) for each in self.settings]

        def named(wanted: str) -> dict[str, Any]:
            return {name: value for kind, name, value in settings if kind == wanted}

        arguments = named(ARGUMENT) | {"connect_args": named(CONNECT_ARGUMENT), "execution_options": named(OPTION)}
        if self.is_async:
            engine = open_async_engine(self.url, **arguments)
        else:
            engine = open_engine(self.url, DIALECTS[self.url.get_backend_name()], 1, **arguments)
        # Importing the application has already added the listeners that it puts on every Engine.
        present = {(name, _name_of(listener)) for name, listener in _listeners(engine)}
        for kind, name, listener in settings:
            if kind == LISTENER and (name, _name_of(listener)) not in present:
                event.listen(engine, name, listener)
        return engine


def _settings(engine: Engine) -> Iterator[tuple[str, str, object]]:
    # An Engine does not say what it was created with, so that is read from SQLAlchemy's private names.
    dialect, creator = engine.dialect, engine.pool._creator
    if getattr(creator, "__module__", None) == "sqlalchemy.engine.create":
        from_url = dialect.create_connect_args(engine.url)[1]
        for name, value in inspect.getclosurevars(creator).nonlocals["cparams"].items():
            if name not in from_url or value != from_url[name]:
                yield CONNECT_ARGUMENT, name, value
    else:
        yield ARGUMENT, "creator", creator
    for name in _DIALECT_ARGUMENTS:
        if (value := vars(dialect).get(name, vars(dialect).get(f"_{name}"))) is not None:
            yield ARGUMENT, name, value
    yield ARGUMENT, "hide_parameters", engine.hide_parameters
    yield from ((OPTION, name, value) for name, value in engine.get_execution_options().items())
    yield from ((LISTENER, name, listener) for name, listener in _listeners(engine))


def _listeners(engine: Engine) -> list[tuple[str, Any]]:
    """The application's listeners, without those of SQLAlchemy and of Deadpool, which a new Engine gets anyway."""
    events = ((engine.dialect, ("do_connect",)), (engine.pool, _POOL_EVENTS), (engine, _ENGINE_EVENTS))
    return [
        (name, listener)
        for target, names in events
        for name in names
        for listener in getattr(target.dispatch, name)
        if not (getattr(listener, "__module__", None) or "").startswith(("sqlalchemy.", "deadpool."))
    ]


def _name_of(listener: object) -> str:
    return getattr(listener, "__qualname__", type(listener).__qualname__)
