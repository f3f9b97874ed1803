"""Starting a worker once the application is ready, and blocking until a signal ends it."""

import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from deadpool.executor.service import Service
from deadpool.executor.setting import Options

log = logging.getLogger("deadpool")


class Launch:
    """One start of a pool. `begin` is called at once if the application is ready, and otherwise when it is."""

    def __init__(self, options: Options, begin: Callable[[], Service]) -> None:
        self._options, self._begin = options, begin
        self.pid = os.getpid()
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
            return self._options.ready is None or bool(self._options.ready())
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


class Signals:
    """SIGINT and SIGTERM as a request to stop; a second one ends the wait for running work."""

    def __init__(self) -> None:
        self._launch: Launch | None = None
        self._received = 0

    def direct_at(self, launch: Launch) -> None:
        self._launch = launch
        launch.stopping |= bool(self._received)

    @contextmanager
    def handled(self) -> Iterator[None]:
        on_main_thread = threading.current_thread() is threading.main_thread()
        names = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
        earlier = {name: signal.signal(name, self._receive) for name in names}
        try:
            yield
        finally:
            for name, handler in earlier.items():
                signal.signal(name, handler)

    def _receive(self, *_: object) -> None:
        self._received += 1
        if self._launch:
            self._launch.stopping = True
            if self._received == 2:
                self._launch.hurry.set()
