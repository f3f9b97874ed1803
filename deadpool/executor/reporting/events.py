"""Tells the log and `on_event` what has happened."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from deadpool.executor.inbox import Inbox
from deadpool.executor.options import Options
from deadpool.executor.reporting import logs
from deadpool.executor.reporting.event_queue import EventQueue
from deadpool.executor.reporting.outcome_log import LOST, OutcomeLog
from deadpool.executor.reporting.throughput import ThroughputCounter
from deadpool.model.claim import Outcome
from deadpool.model.intent import DONE, SKIPPED
from deadpool.model.records import Event
from deadpool.model.spec import Spec
from deadpool.model.text import headline
from deadpool.store import Clock

REPEAT_AFTER = 60.0


class Events:
    """Any thread may call this."""

    def __init__(self, clock: Clock, options: Options, inbox: Inbox) -> None:
        self._clock, self._meters = clock, options.meters
        self.queue = EventQueue(options.on_event, clock, inbox, self.trouble)
        self.log = OutcomeLog(clock)
        self.throughput = ThroughputCounter(clock)
        self.last_successes: dict[str, datetime] = {}
        """When each intent job last succeeded, which its rows cannot tell once they have recurred or been deleted."""
        self._last_logged: dict[tuple[str, str | None, type], float] = {}

    def outcomes(self, spec: Spec, written: Sequence[Outcome], lost: Sequence[Outcome] = ()) -> None:
        """Report outcomes that are in the database, and those that the guard refused."""
        self.throughput.count(spec.name, written)
        usual_level = logging.DEBUG if spec.model else logging.INFO
        anyone_hears = bool(self._meters or self.queue.listener) or logs.log.isEnabledFor(usual_level)
        for each in _with_missed_apart(written) if spec.recurrence else written:
            # A row that was released before it started has had no outcome.
            if each.error or ((each.spent or each.reason) and (anyone_hears or each.reason == "misfire")):
                self._report(spec, each, each.state, usual_level)
        for each in lost:
            self._report(spec, each, LOST, usual_level)
        if spec.model and any(each.state == DONE for each in written):
            self.last_successes[spec.name] = self._clock.now()

    def trouble(self, what: str, error: BaseException, job: str | None = None) -> None:
        """Log an error that the worker carries on from. Each type is logged once a minute."""
        summary, now, kind = headline(error), self._clock.monotonic(), (what, job, type(error))
        if kind not in self._last_logged or now - self._last_logged[kind] >= REPEAT_AFTER:
            self._last_logged[kind] = now
            logs.write(logging.ERROR, "%s failed: %s", what, summary, error=error, fields={"job": job} if job else None)

    def _report(self, spec: Spec, outcome: Outcome, state: str, usual_level: int) -> None:
        event = _event(spec, outcome, state)
        if self.queue.listener:
            self.queue.add(event)
        for meter in self._meters:
            try:
                meter(event)
            except Exception as error:
                self.trouble("counting an outcome", error, event.job)
        if not outcome.is_logged or state != outcome.state:
            self.log.write(spec, outcome, state, usual_level)


def _with_missed_apart(outcomes: Sequence[Outcome]) -> Iterator[Outcome]:
    """A stretch of skipped instants is an event of its own."""
    for each in outcomes:
        if not each.is_missed:
            yield each
        if missed := each.missed:
            yield Outcome(
                replace(each.claim, scheduled_for=missed.first, attempt=0), SKIPPED, missed.reason, str(missed)
            )


def _event(spec: Spec, outcome: Outcome, state: str) -> Event:
    claim = outcome.claim
    event = Event(
        job=claim.job,
        id=claim.id,
        state=state,
        reason=None if state == LOST else outcome.reason,
        attempt=claim.attempt,
        scheduled_for=claim.scheduled_for.astimezone(spec.zone),
        duration=None if outcome.duration is None else timedelta(seconds=outcome.duration),
        error=outcome.error,
        tenant=claim.tenant,
    )
    object.__setattr__(event, "_exception", outcome.exception)
    return event
