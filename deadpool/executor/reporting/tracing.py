"""An OpenTelemetry span for each attempt, if the application has set tracing up.

Spans cross from a submit to an attempt, and from a worker to its child, as W3C's `traceparent` text.
"""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from deadpool.executor.attempts.attempt import PERFORM, Attempt, Result
from deadpool.model.claim import Stop
from deadpool.model.text import describe

API = "opentelemetry.trace"
MOST_EXCEPTIONS = 10
FLUSH_MILLISECONDS = 1000


class Tracer:
    def __init__(self) -> None:
        self._trace: Any = None

    def look_for_provider(self) -> None:
        """OpenTelemetry is never imported here: an application that uses it has done so."""
        trace: Any = sys.modules.get(API)
        if self._trace is None and hasattr(trace, "get_tracer_provider"):
            idle = isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider)
            self._trace = None if idle else trace

    def around(self, attempt: Attempt, execute: Callable[[Attempt], Result]) -> Result:
        trace, claim = self._trace, attempt.claims[0]
        if trace is None or attempt.kind is not PERFORM:
            return execute(attempt)
        links = [trace.Link(_span_context(trace, claim.trace_parent))] if claim.trace_parent else []
        with trace.get_tracer("deadpool").start_as_current_span(
            claim.job, kind=trace.SpanKind.CONSUMER, attributes=_attributes(attempt), links=links
        ) as span:
            attempt.trace_parent = current_trace_parent()
            result = execute(attempt)
            _record_errors(trace, span, result)
            return result


def current_trace_parent() -> str | None:
    trace: Any = sys.modules.get(API)
    if not hasattr(trace, "get_current_span") or not (context := trace.get_current_span().get_span_context()).is_valid:
        return None
    return f"00-{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}"


@contextmanager
def under_workers_span(trace_parent: str | None) -> Iterator[None]:
    """In a child, make the attempt's span the current one."""
    if trace_parent is None:
        yield
        return
    trace = importlib.import_module(API)  # The worker has it, though the job's own module may import it later.
    with trace.use_span(trace.NonRecordingSpan(_span_context(trace, trace_parent))):
        yield
    if flush := getattr(trace.get_tracer_provider(), "force_flush", None):
        flush(FLUSH_MILLISECONDS)  # A child ends by being killed, which exports nothing.


def _span_context(trace: Any, trace_parent: str) -> Any:
    _, trace_id, span_id, flags = (int(each, 16) for each in trace_parent.split("-"))
    return trace.SpanContext(trace_id, span_id, is_remote=True, trace_flags=trace.TraceFlags(flags))


def _attributes(attempt: Attempt) -> dict[str, object]:
    claim, rows = attempt.claims[0], len(attempt.claims)
    return {
        "deadpool.job": claim.job,
        "deadpool.id": str(claim.id),
        "deadpool.attempt": claim.attempt,
        "deadpool.rows": rows,
        "messaging.system": "deadpool",
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.destination.name": claim.job,
        **(
            {"messaging.batch.message_count": rows} if attempt.spec.batched else {"messaging.message.id": str(claim.id)}
        ),
    }


def _record_errors(trace: Any, span: Any, result: Result) -> None:
    """From their stored text, which is all that a child sends back."""
    errors = [describe(result.error)] if isinstance(result, Stop) else [each.error for each in result.outcomes]
    for position, error in enumerate(list(dict.fromkeys(filter(None, errors)))[:MOST_EXCEPTIONS]):
        summary, _, traceback = error.partition("\n\n")
        kind, _, message = summary.partition(": ")
        details = {"exception.type": kind, "exception.message": message, "exception.stacktrace": traceback}
        span.add_event("exception", details)
        if not position:
            span.set_attribute("error.type", kind)
            span.set_status(trace.Status(trace.StatusCode.ERROR, summary.partition("\n")[0]))
