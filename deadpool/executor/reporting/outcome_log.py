"""A log line for each outcome, with repeats summarised."""

import logging
import threading
from collections import Counter
from datetime import UTC

from deadpool.executor.reporting import logs
from deadpool.model.claim import Claim, Outcome
from deadpool.model.intent import DONE, FAILED
from deadpool.model.spec import Spec
from deadpool.model.text import describe
from deadpool.rules import repeats
from deadpool.rules.repeats import RepeatCounter
from deadpool.store import Clock

LOST = "lost"
"""The state, in an event or the log only, of an attempt that found its row taken over."""
PERIOD = 60.0
LOGGED_IN_FULL, LOGGED_AT_ALL = 10, 250
"""Of a job's like failures in one period: how many are logged with their traceback, and how many have a line."""


class OutcomeLog:
    """Any thread may call this."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._repeats, self._lock = clock, RepeatCounter(PERIOD), threading.Lock()
        self._not_logged: Counter[tuple[int, str, str]] = Counter()
        """By level, job and outcome."""

    def write(self, spec: Spec, outcome: Outcome, state: str, usual_level: int) -> None:
        """Give the outcome a line, or else count it."""
        if not self.write_line(spec, outcome, state, usual_level):
            level, how = _level_and_text(outcome, state, usual_level)
            error_type = repeats.kind_of_error(outcome.error)[:1] if outcome.error else ()
            with self._lock:
                self._not_logged[level, outcome.claim.job, ": ".join([how, *error_type])] += 1

    def write_line(self, spec: Spec, outcome: Outcome, state: str, usual_level: int = logging.INFO) -> bool:
        """Returns False if there have been too many like it."""
        claim, error, (level, how) = outcome.claim, outcome.error, _level_and_text(outcome, state, usual_level)
        if not logs.log.isEnabledFor(level):
            return True
        if state != DONE:
            kind = claim.job, how, repeats.kind_of_error(error or "")
            if (count := self._repeats.count(kind, self._clock.monotonic())) > LOGGED_AT_ALL:
                return False
            if error and count > LOGGED_IN_FULL:
                error = repeats.without_traceback(error)
        text = how + (f": {error.splitlines()[0]}" if error else "")
        # A recurring row has the same id at every instant. One that fails before any attempt has had no instant.
        if spec.recurrence and (claim.attempt or state != FAILED):
            text += f" (for {claim.scheduled_for.astimezone(UTC).isoformat()})"
        line = claim.job, claim.id, claim.attempt, text
        trace = error if outcome.exception or state == FAILED else None
        fields = logs.fields_of(claim)
        logs.write(level, "%s %s, attempt %d: %s", *line, fields=fields, error=outcome.exception, trace=trace)
        return True

    def hook_raised(self, hook: str, claim: Claim, error: BaseException) -> None:
        kind = claim.job, hook, repeats.kind_of_error(describe(error))
        if self._repeats.count(kind, self._clock.monotonic()) > LOGGED_IN_FULL:
            with self._lock:
                self._not_logged[logging.ERROR, claim.job, f"{hook} raised {type(error).__name__}"] += 1
        else:
            fields = logs.fields_of(claim)
            logs.write(logging.ERROR, "%s.%s raised for row %s", claim.job, hook, claim.id, error=error, fields=fields)

    def write_counts(self) -> None:
        """Log how many outcomes have had no line of their own since the last call."""
        with self._lock:
            counts, self._not_logged = self._not_logged, Counter()
        for (level, job, how), count in counts.items():
            logs.write(level, "%s: %d more attempt(s) like those above: %s", job, count, how, fields={"job": job})


def _level_and_text(outcome: Outcome, state: str, usual_level: int) -> tuple[int, str]:
    reason = None if state == LOST else outcome.reason
    troubling = outcome.error or state == LOST or reason == "misfire"
    level = logging.ERROR if state == FAILED else logging.WARNING if troubling else usual_level
    return level, f"{state} ({reason})" if reason else state
