"""Starting a worker once the application is ready, and blocking until it is to stop."""

import logging
import os
import threading
from asyncio import AbstractEventLoop
from collections.abc import Callable, Mapping

from deadpool.executor.service import Service
from deadpool.executor.setting import Options
from deadpool.executor.worker import Worker
from deadpool.model.checks import require_finished
from deadpool.model.spec import Spec
from deadpool.store import preflight
from deadpool.store.schema import Schema

log = logging.getLogger("deadpool")


class Launcher:
    """Holds the one launch that a pool may have running."""

    def __init__(self) -> None:
        self._launch: Launch | None = None
        self._pid = os.getpid()

    @property
    def running(self) -> "Launch | None":
        return self._launch if self._pid == os.getpid() else None  # A fork has none of its parent's threads.

    def start(
        self, schema: Schema, specs: Mapping[str, Spec], options: Options, event_loop: AbstractEventLoop | None
    ) -> "Launch":
        if self.running:
            raise RuntimeError("this pool is already running")
        for spec in specs.values():
            if spec.isolation == "process":
                spec.pickled()
        # dictConfig and fileConfig turn off every logger that exists already, unless they are told not to.
        log.disabled = False

        def begin() -> Service:
            database = schema.open(specs.values())
            database.coordination.dispose()  # The application may have added listeners since these connections opened.
            for warning in preflight.check_engines(database, specs.values()):
                log.warning("%s", warning)
            return Service(Worker(database, specs, options), event_loop)

        launch = Launch(options, begin)
        self._launch, self._pid = launch, os.getpid()
        return launch

    def stop(self) -> None:
        if launch := self.running:
            launch.stop()
            self._launch = None


class Launch:
    """One start of a pool. `begin` is called at once if the application is ready, and otherwise when it is."""

    def __init__(self, options: Options, begin: Callable[[], Service]) -> None:
        self._options, self._begin = options, begin
        self.service: Service | None = None
        self.problem: str | None = None
        self.stopping = False
        self.hurry = threading.Event()
        """Set to end the wait for running work."""
        self._stopped = threading.Event()
        self._lock = threading.Lock()
        if self._is_ready():
            self.service = begin()
        else:
            log.info("waiting until the application is ready")
            threading.Thread(target=self._begin_when_ready, name="deadpool-ready", daemon=True).start()

    def stop(self) -> None:
        self.stopping = True
        self._stopped.set()
        with self._lock:
            service, self.service = self.service, None
            if service:
                service.stop(self.hurry)

    def wait(self, *, until_drained: bool) -> None:
        """Block until asked to stop, or until nothing is due or running."""
        drained = None
        while not self.stopping and not (drained and drained.is_set()):
            if until_drained and not drained and (service := self.service):
                drained = service.worker.loop.drains.request()
            # A signal handler may set no event: it could be interrupting that event's own lock.
            (drained or self._stopped).wait(0.2)

    def _is_ready(self) -> bool:
        try:
            return self._options.ready is None or bool(require_finished(self._options.ready(), "ready"))
        except Exception:
            log.warning("ready() raised, which counts as not ready", exc_info=True)
            return False

    def _begin_when_ready(self) -> None:
        while self.service is None and not self._stopped.wait(self._options.poll.total_seconds()):
            ready = self._is_ready()
            with self._lock:
                try:
                    self.service = self._begin() if ready and not self.stopping else None
                    self.problem = None
                except Exception as error:
                    self.problem = f"the worker cannot start: {error}"
                    log.exception("the worker cannot start, and will try again")
