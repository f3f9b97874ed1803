"""Waking on commit, tracing, and running where there is no fork."""

import queue
import subprocess
import sys
import textwrap

import pytest
from sqlalchemy.orm import Session

from deadpool import IntentJob, Job
from tests.support.app import Task, effects
from tests.support.waiting import PATIENCE, seconds, until

NEVER = 3600


def test_a_commit_wakes_a_worker_in_this_process_without_a_poll(make_pool, engine):
    ran = queue.Queue()

    class Rows(IntentJob[Task]):
        def perform(self, task, run):
            ran.put(task.note)

    class Submitted(Job):
        def perform(self, run):
            ran.put(run.payload)

    with make_pool(Rows(), Submitted(), poll=seconds(NEVER)) as pool:
        for note in ("first", "second"):
            pool.drain()
            with Session(engine) as session, session.begin():
                session.add(Task(note=note))
            assert ran.get(timeout=PATIENCE) == note
            pool.submit(Submitted, note)
            assert ran.get(timeout=PATIENCE) == note


@pytest.mark.parametrize("kind", ["postgres"], indirect=True)
def test_on_postgres_a_commit_wakes_another_process(processes, engine):
    processes.start_many(1, "Record()", poll=NEVER)
    for count in range(1, 6):
        with Session(engine) as session, session.begin():
            session.add(Task())
        until(lambda count=count: len(effects(engine)) == count)


def run_script(script, folder):
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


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


def test_the_core_runs_without_fork_or_posix_signals(tmp_path):
    run_script(
        """
        import asyncio, logging, os, random, signal, subprocess, threading
        for module, names in ((os, "fork register_at_fork killpg setpgid"), (signal, "SIGKILL SIGHUP SIGALRM")):
            for name in names.split():
                delattr(module, name)
        from deadpool import Deadpool, Job

        class Last(Job):
            def perform(self, run):
                signal.raise_signal(signal.SIGINT)

        pool = Deadpool("sqlite:///app.db", [Last()])
        id = pool.submit(Last)
        pool.run()
        assert pool.get(Last, id).state == "done"
        """,
        tmp_path,
    )
