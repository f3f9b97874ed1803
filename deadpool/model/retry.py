"""The retry policy: tenacity's strategies, fed from the row instead of from a sleeping thread."""

import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_not_exception_message,
    retry_if_not_exception_type,
    retry_unless_exception_type,
)

from deadpool.model.errors import LONGEST_WAIT, Snooze, leaves_of
from deadpool.model.policies import is_count, is_span, require

Errors = type[BaseException] | tuple[type[BaseException], ...]
# These would accept any group, whatever it holds.
_EXCLUDING = (retry_if_not_exception_type, retry_unless_exception_type, retry_if_not_exception_message)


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
        retried = self._worth_retrying(error, failures, elapsed)
        if retried is None or (self.max_attempts is not None and failures >= self.max_attempts):
            return None
        state = _state(retried, failures, elapsed)
        # stop_before_delay reads the coming wait, so it is worked out first.
        state.upcoming_sleep = min(max(self._seconds(state), 0.0), LONGEST_WAIT.total_seconds())
        return None if self.stop and self.stop(state) else timedelta(seconds=state.upcoming_sleep)

    def _worth_retrying(self, error: BaseException, failures: int, elapsed: timedelta) -> BaseException | None:
        """The error that `on` accepts. Of a group that it does not accept as such, it must accept every error."""

        def accepts(each: BaseException) -> bool:
            if isinstance(self.on, type | tuple):
                return isinstance(each, self.on)
            return self.on(_state(each, failures, elapsed))

        if isinstance(error, BaseExceptionGroup) and not isinstance(self.on, _EXCLUDING):
            with suppress(AttributeError):  # A predicate that was written for the errors inside.
                if accepts(error):
                    return error
        errors = [each for each in leaves_of(error) if not isinstance(each, Snooze)]
        return errors[0] if errors and all(map(accepts, errors)) else None

    def _seconds(self, state: RetryCallState) -> float:
        if self.wait is None:
            return min(2.0 ** min(state.attempt_number - 1, 12), 3600.0) * random.uniform(0.75, 1.0)
        wait = self.wait if isinstance(self.wait, timedelta) else self.wait(state)
        return wait.total_seconds() if isinstance(wait, timedelta) else wait


def _state(error: BaseException, failures: int, elapsed: timedelta) -> RetryCallState:
    state = RetryCallState(Retrying(), None, (), {})
    state.attempt_number = failures
    # set_exception stamps the outcome with this process's clock, so the times are set after it.
    state.set_exception((type(error), error, error.__traceback__))
    state.start_time, state.outcome_timestamp = 0.0, elapsed.total_seconds()
    return state


def _is_strategy(value: object) -> bool:
    return callable(value) and not isinstance(value, type)


def _are_errors(value: object) -> bool:
    types = value if isinstance(value, tuple) else (value,)
    return bool(types) and all(isinstance(each, type) and issubclass(each, BaseException) for each in types)
