"""The progress bar of `run --drain`."""

import threading
import time
from collections import Counter
from contextlib import AbstractContextManager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from deadpool.model.intent import PENDING
from deadpool.model.records import Event
from deadpool.pool import Deadpool

RECOUNT_EVERY = 2.0


class Tally:
    """Counts outcomes, and shows them against the work that is left if stderr is a terminal."""

    def __init__(self, pool: Deadpool) -> None:
        self._pool, self._lock = pool, threading.Lock()
        self._states: Counter[str] = Counter()
        self._recount_at = 0.0
        console = Console(stderr=True, soft_wrap=True)
        columns = "Draining", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        self._bar = Progress(
            *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
        )
        self._task = self._bar.add_task("", total=None)

    def shown(self) -> AbstractContextManager[object]:
        return nullcontext() if self._bar.disable else self._bar

    def hear(self, event: Event) -> None:
        with self._lock:
            self._states["put back" if event.state == PENDING else event.state] += 1
            heard = self._states.total()
            if recount := not self._bar.disable and time.monotonic() >= self._recount_at:
                self._recount_at = time.monotonic() + RECOUNT_EVERY
        self._bar.update(self._task, completed=heard, total=heard + self._left() if recount else None)

    def summary(self) -> str:
        return ", ".join(f"{count:,} {state}" for state, count in self._states.most_common()) or "nothing was due"

    def _left(self) -> int:
        return sum(job.running + (job.pending if job.lag else 0) for job in self._pool.status() if not job.paused)
