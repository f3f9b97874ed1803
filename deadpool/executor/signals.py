"""SIGINT and SIGTERM as requests to stop."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_replaced: dict[int, Any] = {}
"""The handlers in whose place ours stand."""
_forking = threading.local()


class Signals:
    """Counts stop signals. The first asks the worker to stop, and a second ends its wait for running work."""

    def __init__(self) -> None:
        self.received = 0

    def handled(self) -> AbstractContextManager[None]:
        return handled_by(self._receive)

    def _receive(self, *_: object) -> None:
        self.received += 1


@contextmanager
def handled_by(handler: Callable[..., None]) -> Iterator[None]:
    """Handle the stop signals, if this is the main thread. A process that a job forks gets the earlier handlers."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    is_nested = bool(_replaced)  # As when one pool's `ready` drains another.
    earlier: dict[int, Any] = {name: signal.signal(name, handler) or signal.SIG_DFL for name in STOP_SIGNALS}
    replaced = earlier if is_nested else _replaced
    replaced.update(earlier)
    try:
        yield
    finally:
        _restore(replaced)


def _restore(handlers: dict[int, Any]) -> None:
    while handlers:
        signal.signal(*handlers.popitem())


def _before_fork() -> None:
    # A signal that reached the new process before its handlers were restored would be dropped.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS) if _replaced else None


def _after_fork() -> None:
    if (mask := getattr(_forking, "mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _restore(_replaced))
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
