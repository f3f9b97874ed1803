"""Tells the log and the listeners what happened."""

import logging
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from typing import Any

from deadpool.executor import logs
from deadpool.model.checks import require_finished
from deadpool.model.intent import DONE, FAILED
from deadpool.model.records import Event
from deadpool.model.spec import Spec
from deadpool.model.text import headline
from deadpool.store.clock import Clock
from deadpool.store.outcomes import Outcome

LOST = "lost"
REPEAT_AFTER = 60.0


class Reporter:
    def __init__(self, clock: Clock, listeners: Sequence[Callable[[Event], object]]) -> None:
        self._clock, self._listeners = clock, listeners
        self.successes: dict[str, datetime] = {}
        """When each intent job last succeeded, until the heartbeat has stored it."""
        self.on_error: Callable[[BaseException, bool], object] = lambda error, final: None
        self._troubles: dict[str, tuple[str, float]] = {}

    def outcomes(self, spec: Spec, written: Sequence[Outcome], lost: Sequence[Outcome] = ()) -> None:
        """Report outcomes that are in the database, and those that the guard refused."""
        routine = logging.DEBUG if spec.model else logging.INFO
        heard = bool(self._listeners) or logs.log.isEnabledFor(routine)
        for each in written:
            # A row handed back before it started has had no outcome.
            if each.error or ((each.spent or each.reason) and (heard or each.reason == "misfire")):
                self._tell(spec, each, each.state, routine)
        for each in lost:
            self._tell(spec, each, LOST, routine)
        if spec.model and any(each.state == DONE for each in written):
            self.successes[spec.name] = self._clock.now()

    def trouble(self, what: str, error: BaseException, job: str | None = None) -> None:
        """Log an error that the worker carries on from. One that persists is logged once a minute."""
        self.on_error(error, False)
        summary, now = headline(error), self._clock.monotonic()
        before, logged = self._troubles.get(what, ("", 0.0))
        if summary != before or now - logged >= REPEAT_AFTER:
            self._troubles[what] = summary, now
            logs.write(logging.ERROR, "%s failed: %s", what, summary, error=error, fields={"job": job} if job else None)

    def _tell(self, spec: Spec, outcome: Outcome, state: str, routine: int) -> None:
        if outcome.exception and state != LOST:
            self.on_error(outcome.exception, state == FAILED)
        event = _event(spec, outcome, state)
        _log(event, outcome, routine)
        for listener in self._listeners:
            try:
                require_finished(listener(event), "on_event")
            except (Exception, SystemExit) as error:
                self.trouble("on_event", error, event.job)


def _event(spec: Spec, outcome: Outcome, state: str) -> Event:
    claim = outcome.claim
    return Event(
        job=claim.job,
        id=claim.key,
        state=state,
        reason=None if state == LOST else outcome.reason,
        attempt=claim.attempt,
        scheduled_for=claim.scheduled_for.astimezone(spec.zone),
        duration=None if outcome.duration is None else timedelta(seconds=outcome.duration),
        error=outcome.error,
    )


def _log(event: Event, outcome: Outcome, routine: int) -> None:
    troubling = event.error or event.state == LOST or event.reason == "misfire"
    level = logging.ERROR if event.state == FAILED else logging.WARNING if troubling else routine
    how = event.state + (f" ({event.reason})" if event.reason else "")
    how += f": {event.error.splitlines()[0]}" if event.error else ""
    cause: dict[str, Any] = {"error": outcome.exception, "trace": event.error} if event.state == FAILED else {}
    line = event.job, event.id, event.attempt, how
    logs.write(level, "%s %s, attempt %d: %s", *line, fields=logs.fields_of(outcome.claim), **cause)
