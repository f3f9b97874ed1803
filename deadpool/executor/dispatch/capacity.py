"""How many attempts this worker may claim for each job: what it can start within about a second."""

from collections.abc import Sequence

from deadpool.executor.dispatch.job_state import JobState
from deadpool.executor.runners.runner import Line, Runner

HORIZON = 1.0
"""A worker claims only what it can start within about this many seconds."""


def portions(runner: Runner, jobs: Sequence[JobState], attempts_on_runner: int, now: float) -> dict[JobState, int]:
    """Share a runner's free time among jobs, which are in the order of their turn.

    A job whose attempt does not fit holds up those after it, and so cannot starve.
    """
    jobs = [job for job in jobs if len(job.line.waiting) <= job.line.low_water]
    free = _free_seconds(runner, now) + 1e-9
    even_share = free / max(len(jobs), 1)
    shares: dict[JobState, int] = {}
    for job in jobs:
        cost = _cost(job.line)
        attempts = min(int(min(free, max(even_share, cost)) / cost), job.spec.batch_size)
        if not job.spec.recoveries:
            # A row that is claimed and not yet started would be failed if this worker died.
            attempts = min(attempts, runner.size - attempts_on_runner - sum(shares.values()))
        if attempts < 1:
            break
        shares[job] = attempts
        free -= min(attempts, job.spec.concurrency.n if job.spec.concurrency else attempts) * cost
    return shares


def low_water(job: JobState) -> int:
    """With no more than this many attempts waiting, it is time to claim for the job again."""
    if job.spec.batched:
        return 0
    return min(job.spec.batch_size, int(job.runner.size * HORIZON / _cost(job.line) / 2))


def _cost(line: Line) -> float:
    """The seconds that one attempt is expected to take. Until that is known, it gets a thread to itself."""
    return HORIZON if (pace := line.pace) is None else min(max(pace, 1e-5), HORIZON)


def _free_seconds(runner: Runner, now: float) -> float:
    """The seconds of work that the runner could still start within the horizon."""
    waiting = sum(len(line.waiting) * _cost(line) for line in runner.waiting_lines())
    running = 0.0
    for attempt in runner.running.copy():
        so_far = 0.0 if (started_at := attempt.started_at) is None else now - started_at
        running += min(max(_cost(runner.line(attempt.spec)), so_far), HORIZON)
    return runner.size * HORIZON - waiting - running
