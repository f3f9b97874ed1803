"""SIGINT and SIGTERM as requests to stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from deadpool.executor.launch import Launch


class Signals:
    """The first stops the launch, even one that is yet to come. A second ends the wait for running work."""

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
