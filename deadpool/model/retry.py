"""The retry policy: tenacity's strategies, fed from the row instead of from a sleeping thread."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

from tenacity import RetryCallState, Retrying

from deadpool.model.errors import LONGEST_WAIT
from deadpool.model.policies import is_count, is_span, require

Errors = type[BaseException] | tuple[type[BaseException], ...]


@dataclass(frozen=True)
class Retry:
    """Try up to `max_attempts` times in all.

    `wait` is a timedelta or a tenacity wait; by default it doubles from about a second to about an hour.
    `on` is the exception types, or a tenacity predicate, worth retrying. `stop` is a tenacity stop.
    """

    max_attempts: int | None = None
    wait: timedelta | Callable[[RetryCallState], float] | None = None
    on: Errors | Callable[[RetryCallState], bool] = Exception
    stop: Callable[[RetryCallState], bool] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.on, list | set):
            object.__setattr__(self, "on", tuple(self.on))
        bounded = is_count(self.max_attempts, 1) or (self.max_attempts is None and self.stop is not None)
        require(bounded, "Retry's max_attempts", self.max_attempts, "a whole number from 1, such as Retry(5)")
        waits = self.wait is None or is_span(self.wait) or _is_strategy(self.wait)
        require(waits, "Retry's wait", self.wait, "a timedelta or a tenacity wait, such as wait_fixed(5)")
        matches = _are_errors(self.on) or _is_strategy(self.on)
        require(matches, "Retry's on", self.on, "exception types or a tenacity predicate")
        stops = self.stop is None or _is_strategy(self.stop)
        require(stops, "Retry's stop", self.stop, "a tenacity stop, such as stop_after_delay(3600)")

    def _next_wait(self, error: BaseException, failures: int, elapsed: timedelta) -> timedelta | None:
        state = RetryCallState(Retrying(), None, (), {})
        state.attempt_number = failures
        # set_exception stamps the outcome with this process's clock, so the times are set after it.
        state.set_exception((type(error), error, error.__traceback__))
        state.start_time, state.outcome_timestamp = 0.0, elapsed.total_seconds()
        worth_it = isinstance(error, self.on) if isinstance(self.on, type | tuple) else self.on(state)
        if not worth_it or (self.max_attempts is not None and failures >= self.max_attempts):
            return None
        # stop_before_delay reads the coming wait, so it is worked out first.
        state.upcoming_sleep = min(max(self._seconds(state), 0.0), LONGEST_WAIT.total_seconds())
        return None if self.stop and self.stop(state) else timedelta(seconds=state.upcoming_sleep)

    def _seconds(self, state: RetryCallState) -> float:
        if self.wait is None:
            return min(2.0 ** min(state.attempt_number - 1, 12), 3600.0) * random.uniform(0.75, 1.0)
        wait = self.wait if isinstance(self.wait, timedelta) else self.wait(state)
        return wait.total_seconds() if isinstance(wait, timedelta) else wait


def _is_strategy(value: object) -> bool:
    return callable(value) and not isinstance(value, type)


def _are_errors(value: object) -> bool:
    types = value if isinstance(value, tuple) else (value,)
    return bool(types) and all(isinstance(each, type) and issubclass(each, BaseException) for each in types)
