"""Shows other processes that this worker is alive, and what is wrong with it."""

import threading
from collections.abc import Callable
from datetime import datetime

from deadpool.executor.setting import Setting
from deadpool.store import registry


class Heartbeat:
    def __init__(self, setting: Setting, started_at: datetime, problems: Callable[[], list[str]]) -> None:
        self._setting, self._started_at, self._problems = setting, started_at, problems
        self.bell = threading.Event()

    def step(self) -> float:
        setting = self._setting
        me = registry.Peer(setting.worker, self._started_at, list(setting.specs), self._problems())
        successes = setting.reporter.successes.copy()
        registry.beat(setting.database, me, setting.lease, successes)
        for job, at in successes.items():
            if setting.reporter.successes[job] == at:
                del setting.reporter.successes[job]
        return min(setting.lease_seconds / 3, 10)

    def leave(self) -> None:
        registry.leave(self._setting.database, self._setting.worker, self._setting.reporter.successes.copy())
