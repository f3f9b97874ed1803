"""What every part of a worker shares."""

import inspect
import secrets
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from os import getpid

from deadpool.executor.reporter import Reporter
from deadpool.executor.tracer import Tracer
from deadpool.model.policies import MOST_AT_ONCE, is_count, is_span, require
from deadpool.model.records import Event
from deadpool.model.spec import Spec
from deadpool.store.database import Database


@dataclass(frozen=True)
class Options:
    """A pool's arguments, as its workers need them."""

    threads: int
    tasks: int
    lease: timedelta
    poll: timedelta
    shutdown_timeout: timedelta
    ready: Callable[[], object] | None
    listeners: list[Callable[[Event], object]]

    def __post_init__(self) -> None:
        for name in ("threads", "tasks"):
            require(is_count(getattr(self, name), 1), name, getattr(self, name), "a whole number from 1")
        few = f"at most {MOST_AT_ONCE:,}; for more at once, start more workers or make the jobs async"
        require(self.threads <= MOST_AT_ONCE, "threads", self.threads, few)
        for name in ("lease", "poll", "shutdown_timeout"):
            fits = is_span(getattr(self, name), zero=name == "shutdown_timeout")
            require(fits, name, getattr(self, name), "a positive timedelta, such as timedelta(seconds=30)")
        for name, hook in [("ready", self.ready), *(("on_event", each) for each in self.listeners)]:
            plain = hook is None or (callable(hook) and not inspect.iscoroutinefunction(hook))
            require(plain, name, hook, "a function that is not async")

    @property
    def patience(self) -> float:
        """The seconds that one of our own transactions may take before its link is taken to have hung."""
        return min(max(self.lease.total_seconds() / 4, 3.0), 60.0)


class Setting:
    """One worker's identity, jobs and database."""

    def __init__(self, database: Database, specs: Mapping[str, Spec], options: Options) -> None:
        self.database, self.specs, self.options = database, specs, options
        self.clock = database.clock
        # Host and process repeat in containers; the random part keeps a restarted worker from being its predecessor.
        self.worker = f"{socket.gethostname()[:50]}:{getpid()}:{secrets.token_hex(4)}"
        self.lease = options.lease
        self.lease_seconds = options.lease.total_seconds()
        self.poll_seconds = options.poll.total_seconds()
        self.reporter = Reporter(self.clock, options.listeners)
        self.tracer = Tracer()
