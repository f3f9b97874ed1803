"""Tables with streams and stages, and jobs on them that worker processes can import."""

import os
import random
import re
import time

from sqlalchemy import Engine, String, event, insert
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from deadpool import Intent, IntentJob, Job, Retry, Stage, Unique
from tests.support.app import Effect, Message, Task
from tests.support.jobs import note
from tests.support.waiting import HOUR, START, seconds

KILLED = 9


class Shop(DeclarativeBase):
    type_annotation_map = {str: String(40)}


class Delivery(Intent, Shop):
    __tablename__ = "deliveries"
    __stream__ = "endpoint"
    id: Mapped[int] = mapped_column(primary_key=True)
    endpoint: Mapped[int | None]


class Entry(Intent, Shop):
    __tablename__ = "entries"
    __tenant__, __stream__, __stage__ = "account", ("book", "position"), "stage"
    id: Mapped[str] = mapped_column(primary_key=True)
    account: Mapped[int]
    book: Mapped[str]
    position: Mapped[int]
    stage: Mapped[str] = mapped_column(default="check")


class Invoice(Intent, Shop):
    __tablename__ = "invoices"
    __stage__ = "stage"
    id: Mapped[int] = mapped_column(primary_key=True)
    stage: Mapped[str] = mapped_column(default="render")


def add_rows(engine, model, *rows):
    with engine.begin() as connection:
        connection.execute(insert(model), rows)


def deliver_to(engine, *endpoints):
    add_rows(engine, Delivery, *({"endpoint": each} for each in endpoints))


class Deliver(IntentJob[Delivery]):
    def __init__(self, work=lambda delivery, run: None):
        self.work, self.seen = work, []

    def perform(self, delivery, run):
        self.seen.append(delivery.id)
        self.work(delivery, run)


class Unreliable(IntentJob[Delivery]):
    """One attempt in five fails."""

    failure, recoveries = Retry(1000, wait=seconds(0)), 1000

    def perform(self, delivery, run):
        run.session.add(Effect(what=f"{delivery.endpoint} {delivery.id}"))
        if random.Random(f"{delivery.id} {run.attempt}").random() < 0.2:
            raise OSError


def do_nothing(invoice, run):
    pass


class Step(IntentJob[Invoice]):
    recoveries = 100

    def __init__(self, stage, then=None, work=do_nothing):
        self.name, self.stage, self.then, self.work, self.runs = stage, Stage(stage), then, work, []

    def perform(self, invoice, run):
        self.runs.append(run)
        run.session.add(Effect(what=f"{self.name} {invoice.id}"))
        if self.then:
            run.next_stage(self.then)
        self.work(invoice, run)


def die_before_statement(number):
    """In a worker's process: end it at once, just before this statement or commit, counted from its first claim."""
    counted = []

    def count(connection, cursor=None, statement="COMMIT", *_):
        if "UPDATE invoices" in statement or (counted and re.search("invoices|effects|COMMIT", statement)):
            counted.append(statement)
            if len(counted) > number:
                os._exit(KILLED)

    event.listen(Engine, "before_cursor_execute", count)
    event.listen(Engine, "commit", count)


def flush(invoice, run):
    run.session.flush()


class Send(IntentJob[Message]):
    def __init__(self, work=lambda message, run: None):
        self.work, self.sent = work, []

    def perform(self, message, run):
        self.sent.append((message.account, (run.now() - START) / HOUR))
        self.work(message, run)


class Index(IntentJob[Task]):
    def perform(self, task, run):
        note("start", run)
        time.sleep(0.003)
        run.session.add(Effect(what=f"{task.id} {task.note}"))
        note("end", run)


class Reindex(Job):
    unique, concurrency = Unique("document"), None

    def perform(self, run):
        run.session.add(Effect(what=str(run.payload["document"])))
