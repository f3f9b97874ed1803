"""Says which jobs have had due rows for a long time without starting one, whatever the cause."""

from collections.abc import Iterable
from typing import NamedTuple

from deadpool.executor.dispatch.job_state import JobState


class Stalls(NamedTuple):
    """Sentences for `health()`. A job that has attempts of its own running is only busy, and gets a warning."""

    problems: list[str]
    warnings: list[str]


def find_stalls(jobs: Iterable[JobState], now: float, stalled_after: float) -> Stalls:
    stalls = Stalls([], [])
    for job in jobs:
        if job.due_since is not None and (seconds := now - max(job.due_since, job.line.started_at)) > stalled_after:
            holders = sorted({attempt.spec.name for attempt in job.runner.places.holders.copy()})
            cause = "" if job.runner.places.free else f"; every thread or task is held by {', '.join(holders)}"
            sentence = f"{job.spec.name} has due rows, and has started none for {seconds:.0f} s{cause}"
            (stalls.warnings if job.spec.name in holders else stalls.problems).append(sentence)
    return stalls
