"""An OpenTelemetry span for each attempt, if the application has set tracing up."""

import sys
from collections.abc import Callable
from typing import Any

from deadpool.executor.attempts.attempt import Attempt, Kind, Result
from deadpool.model.claim import Stop


class Tracer:
    def __init__(self) -> None:
        self._trace: Any = None

    def look_for_provider(self) -> None:
        """OpenTelemetry is never imported here: an application that uses it has done so."""
        trace: Any = sys.modules.get("opentelemetry.trace")
        if self._trace is None and hasattr(trace, "get_tracer_provider"):
            idle = isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider)
            self._trace = None if idle else trace

    def around(self, attempt: Attempt, execute: Callable[[Attempt], Result]) -> Result:
        trace, claim = self._trace, attempt.claims[0]
        if trace is None or attempt.kind is Kind.FAILURE_HOOKS:
            return execute(attempt)
        attributes = {
            "deadpool.job": claim.job,
            "deadpool.id": str(claim.id),
            "deadpool.attempt": claim.attempt,
            "deadpool.rows": len(attempt.claims),
        }
        tracer = trace.get_tracer("deadpool")
        with tracer.start_as_current_span(claim.job, kind=trace.SpanKind.CONSUMER, attributes=attributes) as span:
            attempt.trace_id = trace.format_trace_id(span.get_span_context().trace_id)
            result = execute(attempt)
            errors = (
                [str(result.error)]
                if isinstance(result, Stop)
                else [each.error for each in result.outcomes if each.error]
            )
            if errors:
                span.set_status(trace.Status(trace.StatusCode.ERROR, errors[0].partition("\n")[0]))
            return result
