"""How many attempts this worker may claim for each job: what it can start within about a second."""

from collections.abc import Mapping, Sequence

from deadpool.executor.dispatch.job_state import JobState
from deadpool.executor.runners.runner import Line, Places, Runner
from deadpool.grouping import grouped

HORIZON = 1.0
"""A worker claims only what it can start within about this many seconds."""
MOST_ROWS_IN_BATCHES = 1000
"""The most rows in a claim of several batches. With more, the last batch would be stale, and be read again."""


def portions(runner: Runner, jobs: Sequence[JobState], attempts_on_runner: int, now: float) -> dict[JobState, int]:
    """Share the free time of a runner's ordinary places among jobs, which are in order of priority and then of turn."""
    free, shares = _free_seconds(runner, runner.places, now), dict[JobState, int]()
    idle = runner.places.size - attempts_on_runner + len(runner.reserve.holders)
    for priority, equals in grouped(jobs, lambda job: job.spec.priority).items():
        waiting = sum(len(line.waiting) * _cost(line) for line in runner.waiting_lines() if line.priority >= priority)
        promised = sum(_seconds(job, attempts) for job, attempts in shares.items())
        shares |= _shares(equals, free - waiting - promised, idle - sum(shares.values()))
        if any(_is_left_waiting(job, shares) for job in equals):
            break
    return shares


def lines_to_give_way(runner: Runner, jobs: Sequence[JobState], shares: Mapping[JobState, int]) -> list[Line]:
    """The lines that would take the next free thread from a job of higher priority, which cannot claim until then."""
    highest = max((job.spec.priority for job in jobs if _is_left_waiting(job, shares)), default=None)
    return [] if highest is None else [line for line in runner.waiting_lines() if line.priority < highest]


def portions_of_reserve(runner: Runner, jobs: Sequence[JobState], now: float) -> dict[JobState, int]:
    """As `portions`, for the place that only scheduled runs may have."""
    lines = [line for line in runner.waiting_lines() if line.has_scheduled_runs]
    waiting = sum(_cost(line) for line in lines for each in line.waiting.copy() if each.is_scheduled_run)
    idle = 0 if waiting else runner.reserve.size - len(runner.reserve.holders)
    return _shares(jobs, _free_seconds(runner, runner.reserve, now) - waiting, idle)


def _shares(jobs: Sequence[JobState], free: float, idle_places: int) -> dict[JobState, int]:
    """A job whose attempt does not fit holds up those after it, and so cannot starve."""
    jobs = list(filter(_is_time_to_claim, jobs))
    free += 1e-9
    even_share = free / max(len(jobs), 1)
    shares: dict[JobState, int] = {}
    for job in jobs:
        cost = _cost(job.line)
        attempts = min(int(min(free, max(even_share, cost)) / cost), job.spec.batch_size)
        if not job.spec.recoveries:
            # A row that is claimed and not yet started would be failed if this worker died.
            attempts = min(attempts, idle_places - sum(shares.values()))
        if attempts < 1:
            break
        shares[job] = attempts
        free -= _seconds(job, attempts)
    return shares


def _is_time_to_claim(job: JobState) -> bool:
    """Batches that wait while a place is idle are about to start, so the next claim need not wait for them."""
    return len(job.line.waiting) <= job.line.low_water or (job.spec.batched and job.runner.idle_places > 0)


def _seconds(job: JobState, attempts: int) -> float:
    return min(attempts, job.spec.concurrency.n if job.spec.concurrency else attempts) * _cost(job.line)


def _is_left_waiting(job: JobState, shares: Mapping[JobState, int]) -> bool:
    return job not in shares and not job.line.waiting


def most_rows(job: JobState, attempts: int) -> int:
    """The rows that a claim for this many attempts may take. It takes several batches if all can start at once."""
    spec = job.spec
    if not spec.batched:
        return attempts
    if spec.limit_keys or job.queue.tenant_column is not None:  # The claim would lock rows that it then had to leave.
        return spec.batch_size
    return spec.batch_size * max(1, min(attempts, job.runner.idle_places, MOST_ROWS_IN_BATCHES // spec.batch_size))


def low_water(job: JobState) -> int:
    """With no more than this many attempts waiting, it is time to claim for the job again."""
    if job.spec.batched:
        return 0
    return min(job.spec.batch_size, int(job.runner.places.size * HORIZON / _cost(job.line) / 2))


def _cost(line: Line) -> float:
    """The seconds that one attempt is expected to take. Until that is known, it gets a thread to itself."""
    return HORIZON if (pace := line.pace) is None else min(max(pace, 1e-5), HORIZON)


def _free_seconds(runner: Runner, places: Places, now: float) -> float:
    """The seconds within the horizon for which the attempts that are running leave these places free."""
    running = 0.0
    for attempt in places.holders.copy():
        so_far = 0.0 if (started_at := attempt.started_at) is None else now - started_at
        running += min(max(_cost(runner.line(attempt.spec)), so_far), HORIZON)
    return places.size * HORIZON - running
