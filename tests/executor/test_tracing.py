"""OpenTelemetry spans."""

from tests.support.processes import run_script


def test_each_attempt_is_a_span_whose_trace_id_is_in_the_ledger(tmp_path):
    run_script(
        """
        from datetime import timedelta
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        from deadpool import Deadpool, Job, Retry

        class Plain(Job):
            failure = Retry(2, wait=timedelta(0))
            def perform(self, run):
                assert trace.get_current_span().name == run.job and run.attempt == 2

        class Async(Plain):
            async def perform(self, run):
                super().perform(run)

        provider, spans = TracerProvider(), InMemorySpanExporter()
        provider.add_span_processor(SimpleSpanProcessor(spans))
        trace.set_tracer_provider(provider)
        pool = Deadpool("sqlite:///app.db", [Plain(), Async()])
        ids = {job: pool.submit(job) for job in ("Plain", "Async")}
        pool.drain()
        for job, id in ids.items():
            own, row = [span for span in spans.get_finished_spans() if span.name == job], pool.get(job, id)
            assert row.state == "done" and [span.status.is_ok for span in own] == [False, True]
            assert [each.trace_id for each in row.attempts] == [f"{span.context.trace_id:032x}" for span in own]
        """,
        tmp_path,
    )
