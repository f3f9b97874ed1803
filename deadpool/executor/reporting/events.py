"""Tells the log and `on_event` what has happened."""

import logging
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from typing import Any

from deadpool.executor.reporting import logs
from deadpool.model.claim import Outcome
from deadpool.model.intent import DONE, FAILED
from deadpool.model.records import Event
from deadpool.model.spec import Spec
from deadpool.model.text import headline
from deadpool.model.validation import require_finished
from deadpool.store import Clock

LOST = "lost"
"""The state, in an event only, of an attempt that found its row taken over."""
REPEAT_AFTER = 60.0


class Events:
    """Any thread may call this, and the listeners run on that thread."""

    def __init__(self, clock: Clock, listeners: Sequence[Callable[[Event], object]]) -> None:
        self._clock, self._listeners = clock, listeners
        self.last_successes: dict[str, datetime] = {}
        """When each intent job last succeeded, which its rows cannot tell once they have recurred or been deleted."""
        self._last_logged: dict[str, tuple[str, float]] = {}

    def outcomes(self, spec: Spec, written: Sequence[Outcome], lost: Sequence[Outcome] = ()) -> None:
        """Report outcomes that are in the database, and those that the guard refused."""
        usual_level = logging.DEBUG if spec.model else logging.INFO
        anyone_hears = bool(self._listeners) or logs.log.isEnabledFor(usual_level)
        for each in written:
            # A row that was released before it started has had no outcome.
            if each.error or ((each.spent or each.reason) and (anyone_hears or each.reason == "misfire")):
                self._report(spec, each, each.state, usual_level)
        for each in lost:
            self._report(spec, each, LOST, usual_level)
        if spec.model and any(each.state == DONE for each in written):
            self.last_successes[spec.name] = self._clock.now()

    def trouble(self, what: str, error: BaseException, job: str | None = None) -> None:
        """Log an error that the worker carries on from. One that persists is logged once a minute."""
        summary, now = headline(error), self._clock.monotonic()
        before, logged_at = self._last_logged.get(what, ("", 0.0))
        if summary != before or now - logged_at >= REPEAT_AFTER:
            self._last_logged[what] = summary, now
            logs.write(logging.ERROR, "%s failed: %s", what, summary, error=error, fields={"job": job} if job else None)

    def _report(self, spec: Spec, outcome: Outcome, state: str, usual_level: int) -> None:
        event = _event(spec, outcome, state)
        _log(event, outcome, usual_level)
        for listener in self._listeners:
            try:
                require_finished(listener(event), "on_event")
            except (Exception, SystemExit) as error:
                self.trouble("on_event", error, event.job)


def _event(spec: Spec, outcome: Outcome, state: str) -> Event:
    claim = outcome.claim
    return Event(
        job=claim.job,
        id=claim.id,
        state=state,
        reason=None if state == LOST else outcome.reason,
        attempt=claim.attempt,
        scheduled_for=claim.scheduled_for.astimezone(spec.zone),
        duration=None if outcome.duration is None else timedelta(seconds=outcome.duration),
        error=outcome.error,
    )


def _log(event: Event, outcome: Outcome, usual_level: int) -> None:
    troubling = event.error or event.state == LOST or event.reason == "misfire"
    level = logging.ERROR if event.state == FAILED else logging.WARNING if troubling else usual_level
    how = event.state + (f" ({event.reason})" if event.reason else "")
    how += f": {event.error.splitlines()[0]}" if event.error else ""
    cause: dict[str, Any] = {"error": outcome.exception, "trace": event.error} if event.state == FAILED else {}
    line = event.job, event.id, event.attempt, how
    logs.write(level, "%s %s, attempt %d: %s", *line, fields=logs.fields_of(outcome.claim), **cause)
