"""A thread that keeps calling one part's step."""

import math
import threading
import time
from collections.abc import Callable

from deadpool.executor.setting import Setting


class Routine:
    """Calls `step` on a thread of its own: again after the seconds that it returns, or when the bell rings."""

    def __init__(
        self, setting: Setting, name: str, step: Callable[[], float], bell: threading.Event, longest: float = math.inf
    ) -> None:
        self._setting, self._name, self._step, self._bell, self._longest = setting, name, step, bell, longest
        self.stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"deadpool-{name}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self.stopped.set()
        self._bell.set()

    def join(self, until: float) -> None:
        if self._thread is not threading.current_thread():
            self._thread.join(max(0, until - time.monotonic()))

    def _run(self) -> None:
        while True:
            self._bell.clear()
            if self.stopped.is_set():
                return
            try:
                wait = min(self._step(), self._longest)
            except (Exception, SystemExit) as error:
                self._setting.reporter.trouble(f"the {self._name}", error)
                self.stopped.wait(min(self._setting.poll_seconds, self._setting.lease_seconds / 10))
                continue
            if wait > 0:
                self._bell.wait(None if wait == math.inf else wait)
