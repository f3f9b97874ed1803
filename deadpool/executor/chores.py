"""A worker's background duties: showing that it is alive, and deleting what is past keeping."""

import functools
import threading
from collections import defaultdict
from collections.abc import Callable
from datetime import datetime, timedelta

from deadpool.executor.setting import Setting
from deadpool.model.spec import Spec
from deadpool.store import registry, retention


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


class Sweeper:
    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        self.bell = threading.Event()
        database = setting.database
        self._chores: dict[str, Callable[[], bool]] = {"bookkeeping": lambda: retention.prune_bookkeeping(database)}
        in_ledger: dict[timedelta, list[Spec]] = defaultdict(list)
        for name, spec in setting.specs.items():
            if spec.keep is not None and spec.model:
                self._chores[f"{name}'s rows"] = functools.partial(
                    retention.prune_intents, database, spec, spec.keep, set()
                )
            elif spec.keep is not None:
                in_ledger[spec.keep].append(spec)
        for keep, jobs in in_ledger.items():
            self._chores[f"occurrences after {keep}"] = functools.partial(retention.prune_ledger, database, jobs, keep)
        keeps = [spec.keep.total_seconds() / 2 for spec in setting.specs.values() if spec.keep is not None]
        self._interval = max(min([*keeps, 60.0]), setting.poll_seconds)

    def step(self) -> float:
        # The pause between batches leaves SQLite's write lock free for others.
        return 0.01 if self.sweep() else self._interval

    def sweep(self) -> bool:
        """Delete one batch of each kind. Returns whether more is left."""
        more = False
        for what, chore in self._chores.items():
            try:
                more |= chore()
            except Exception as error:
                self._setting.reporter.trouble(f"deleting {what}", error)
        return more
