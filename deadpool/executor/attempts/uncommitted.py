"""Lets an attempt read what its thread's earlier attempts have left to the recorder."""

import threading
from collections.abc import Callable, Iterable

from deadpool.executor.attempts.attempt import Attempt
from deadpool.model.claim import Claim
from deadpool.store import Queue

FIRST_PAUSE, LONGEST_PAUSE = 0.0005, 0.02


class Uncommitted:
    """The claims whose changes wait to be written. Any thread may call it; each change is one atomic operation."""

    def __init__(self, hurry: Callable[[], None], *, has_one_place: bool) -> None:
        """With `threads=1`, attempts may still run on different threads, so each waits for all earlier changes."""
        self._hurry, self._has_one_place = hurry, has_one_place
        self._waiting: dict[Claim, tuple[int, Queue]] = {}
        self._in_trouble: set[Claim] = set()

    def add(self, attempt: Attempt) -> None:
        """On the thread that ran the attempt."""
        self._waiting[attempt.claims[0]] = threading.get_ident(), attempt.queue

    def note_trouble(self, claim: Claim) -> None:
        """Its group could not take it. From here on only its own job's attempts wait for it."""
        self._in_trouble.add(claim)

    def remove(self, claims: Iterable[Claim]) -> None:
        for claim in claims if self._waiting else ():
            self._waiting.pop(claim, None)
            self._in_trouble.discard(claim)

    def wait(self, attempt: Attempt, thread: int, pause: Callable[[float], None]) -> None:
        """Return once what this thread has left so far has been committed or refused."""
        waiting = self._waiting.copy().items()
        earlier = [(claim, queue) for claim, (left_by, queue) in waiting if left_by == thread or self._has_one_place]
        seconds = FIRST_PAUSE
        if earlier and not attempt.unwritten:
            self._hurry()
            while any(self._holds_up(attempt, claim, queue) for claim, queue in earlier):
                pause(seconds)
                seconds = min(1.5 * seconds, LONGEST_PAUSE)

    def _holds_up(self, attempt: Attempt, claim: Claim, queue: Queue) -> bool:
        return claim in self._waiting and (queue is attempt.queue or not (queue.is_locked or claim in self._in_trouble))
