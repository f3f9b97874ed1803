"""Deletes what is past keeping, in the background."""

import functools
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta

from deadpool.executor.setting import Setting
from deadpool.model.spec import Spec
from deadpool.store import retention
from deadpool.store.database import Database
from deadpool.store.grouping import grouped


class Sweeper:
    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        self.bell = threading.Event()
        keeps = {spec: spec.keep for spec in setting.specs.values() if spec.keep is not None}
        self._chores = dict(_chores(setting.database, keeps))
        self._interval = max(min([*(keep.total_seconds() / 2 for keep in keeps.values()), 60.0]), setting.poll_seconds)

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


def _chores(database: Database, keeps: dict[Spec, timedelta]) -> Iterator[tuple[str, Callable[[], bool]]]:
    yield "bookkeeping", functools.partial(retention.prune_bookkeeping, database)
    for spec, keep in keeps.items():
        if spec.model:
            yield f"{spec.name}'s rows", functools.partial(retention.prune_intents, database, spec, keep, {})
    for keep, specs in grouped((spec for spec in keeps if not spec.model), keeps.__getitem__).items():
        yield f"occurrences after {keep}", functools.partial(retention.prune_ledger, database, specs, keep)
