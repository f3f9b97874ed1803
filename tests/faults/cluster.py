"""Three workers' real parts on one virtual clock, with no threads. A test says which part takes the next step.

A part that uses the database gives way before each of its transactions, so any two can be interleaved. A job gives way
when it sleeps.
"""

import asyncio
import math

from greenlet import GreenletExit, getcurrent, greenlet
from sqlalchemy import event

from deadpool.executor.inbox import PollRequested
from deadpool.executor.reporting.events import Events
from deadpool.executor.runners.runner import Runners
from deadpool.executor.worker import Worker
from deadpool.testing.simulation import _SimulatedPool
from deadpool.testing.virtual_clock import VirtualClock
from deadpool.testing.virtual_runner import NoThreads, VirtualProcess, VirtualRunner
from tests.support.waiting import START, seconds

LEASE, THREADS, LOST = 12, 5, "the reply was lost"
PARTS = ("dispatcher", "runner", "recorder", "renewer", "watchdog", "prober")


class Part(greenlet):
    """One step of a background thread, which can be left between two transactions and taken up again."""

    in_transaction = False


class Node:
    """A worker, and its successors after each crash."""

    def __init__(self, url, jobs, clock, errors):
        self.pool = _SimulatedPool(clock, url, jobs, threads=THREADS, lease=seconds(LEASE))
        self.store, self.clock, self.errors = self.pool._store, clock, errors
        self.loses_next_reply, self.replies_lost = False, 0
        self.steps, self.worker = {}, None
        self._give_way_before_transactions(self.store._database)
        for engine in self.store.engines():
            self._lose_replies_on(engine)

    def start(self):
        def make_runners(tracker, inbox, tracer):
            self.runners = [
                VirtualRunner(THREADS, store, options, tracker, inbox, tracer, self.process) for _ in range(2)
            ]
            return Runners(*self.runners)

        store, options = self.store, self.pool._options
        store._queues.clear()  # A new process knows nothing of what its predecessor had learnt.
        # Or the old queues pile up, until a garbage collection takes longer than PostgreSQL lets a transaction idle.
        store.schema._checked.clear()
        store._database.outage_at = -math.inf
        self.process = VirtualProcess(asyncio.Runner(), [], lambda error: None, self.clock, False)
        queues = store.open(self.pool._specs.values())
        self.worker = Worker(store, queues, options, Events, make_runners, NoThreads())
        self.worker.events.trouble = lambda what, error, job=None: self._note(error)

    def crash(self):
        self.loses_next_reply = False
        self.process.end(self.worker.tracker)
        for step in self.steps.values():
            while step:
                step.throw()  # Again if it gives way, so that no `finally` block gets to write.

    def step(self, part, transactions=1000):
        """Go on with a part's step, or begin one, for at most this many transactions."""
        if part == "runner":
            self.process.wake_sleepers(self.clock.now())
            self.runners[0].start_waiting()
            return
        if not self.steps.get(part):
            self.steps[part] = Part(lambda: self._whole_step(part))
            transactions += 1  # To reach the first.
        while transactions and not self.steps[part].dead:
            self.steps[part].switch()
            transactions -= 1

    def _whole_step(self, part):
        worker = self.worker
        try:
            if part == "dispatcher":
                worker.inbox.send(PollRequested())
            worker.tracker.recorder.flush() if part == "recorder" else getattr(worker, part).step()
        except Exception as error:
            self._note(error)

    def _note(self, error):
        if LOST not in str(error) and not isinstance(error, GreenletExit):
            self.errors.append(error)

    def _give_way_before_transactions(self, database):
        def in_turn(*arguments, transact=database._with_repeats):
            part = getcurrent()
            if not isinstance(part, Part) or part.in_transaction:
                return transact(*arguments)
            part.parent.switch()
            part.in_transaction = True
            try:
                return transact(*arguments)
            finally:
                part.in_transaction = False

        database._with_repeats = in_turn

    def _lose_replies_on(self, engine):
        """Have a commit land, and then raise as the driver does when its connection has gone."""
        has_written, lost = set(), engine.dialect.loaded_dbapi.OperationalError

        def after_commit(connection):
            if id(connection) in has_written and self.loses_next_reply:
                self.loses_next_reply, self.replies_lost = False, self.replies_lost + 1
                has_written.discard(id(connection))
                raise lost(2013, LOST)
            has_written.discard(id(connection))

        def do_commit(connection, commit=engine.dialect.do_commit):
            commit(connection)
            after_commit(connection.dbapi_connection)

        @event.listens_for(engine, "do_execute")
        def do_execute(cursor, statement, parameters, context):
            connection = context.root_connection.connection.dbapi_connection
            if "UPDATE " in statement:
                has_written.add(id(connection))
            if statement == "COMMIT":
                cursor.execute(statement)
                after_commit(connection)
                return True
            return None

        @event.listens_for(engine, "handle_error")
        def disconnect(context):
            context.is_disconnect |= LOST in str(context.original_exception)

        engine.dialect.do_commit = do_commit


class Cluster:
    def __init__(self, url, jobs):
        self.clock, self.errors = VirtualClock(START), []
        """`errors` has whatever went wrong in a worker, other than the crashes and lost replies that were staged."""
        self.operator = _SimulatedPool(self.clock, url, jobs)
        self.operator.migrate()
        self.nodes = [Node(url, jobs, self.clock, self.errors) for _ in range(3)]

    def pass_time(self, count):
        self.clock.time += seconds(count)

    def close(self):
        for pool in (self.operator, *(node.pool for node in self.nodes)):
            pool.stop()
