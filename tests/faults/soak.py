"""Three workers, a steady supply of rows, and a seeded series of faults. `make soak` runs the long form."""

import argparse
import itertools
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from operator import itemgetter

from sqlalchemy import create_engine, func, select

from deadpool import Deadpool
from deadpool.grouping import grouped
from tests.business.shop import Delivery, Invoice, Shop, add_rows
from tests.faults import servers
from tests.faults.proxy import Proxy
from tests.faults.soaked import JOBS, Subscription
from tests.support import jobs
from tests.support.app import Base, Effect, Message, Task, effects, states
from tests.support.databases import fresh_database
from tests.support.processes import Processes
from tests.support.waiting import seconds, until

LEASE = 2
STREAMS, SUBSCRIPTIONS = 200, 5
LOCKS = {"postgresql": "LOCK TABLE {}", "mysql": "LOCK TABLES {} WRITE"}


class Soak:
    def __init__(self, url, folder, server=None, seed=0, prepare=()):
        self.url, self.folder, self.server, self.prepare = url, folder, server, prepare
        self.random, self.faults, self.fed = random.Random(seed), Counter(), Counter()
        self.engine = create_engine(url, pool_pre_ping=True, **({} if server else {"connect_args": {"timeout": 60}}))

    def __enter__(self):
        for base in (Base, Shop):
            base.metadata.create_all(self.engine)
        add_rows(self.engine, Subscription, *({"id": id + 1} for id in range(SUBSCRIPTIONS)))
        self.stack = ExitStack()
        self.stack.callback(self.engine.dispose)
        self.proxy = self.server and self.stack.enter_context(Proxy(self.url))
        self.processes = self.stack.enter_context(Processes(self.url, self.folder))
        self.workers = [self.start(place) for place in range(3)]
        for worker in self.workers:
            self.processes.wait_until_up(worker)
        return self

    def __exit__(self, *_):
        self.stack.close()

    def start(self, place):
        url = self.proxy.url if self.proxy and place == 0 else self.url
        prepare = [*self.prepare, jobs.skew_clock] if place == 1 else self.prepare
        return self.processes.start(
            *JOBS, url=url, prepare=prepare, lease=LEASE, shutdown_timeout=1, threads=6, poll=0.2
        )

    def run(self, rows, faults):
        """Every kind of fault comes up in each round, in a seeded order, and each while fresh rows are being worked."""
        kinds = [self.kill, self.terminate, self.freeze]
        if self.server:
            kinds += [self.restart, self.cut, self.hang, self.lose_statement, self.lose_reply, self.refuse, self.lock]
        rounds = (self.random.sample(kinds, len(kinds)) for _ in itertools.count())
        for number, fault in zip(range(1, faults + 1), itertools.chain.from_iterable(rounds), strict=False):
            self.feed(rows * number // faults - self.fed.total())
            fault()
            self.faults[fault.__name__] += 1
            if number % 50 == 0:
                print(f"{time.strftime('%X')}: {number} of {faults} faults, {self.fed.total():,} rows", flush=True)

    def feed(self, count):
        before, tenth = self.effects_so_far(), count // 10
        fresh = {
            Task: [{"note": None}] * 2 * tenth,
            Delivery: [{"endpoint": self.random.randrange(STREAMS)} for _ in range(tenth)],
            Invoice: [{"stage": "render"}] * tenth,
            Message: [{"account": self.random.randrange(20)} for _ in range(count - 4 * tenth)],
        }
        for model, rows in fresh.items():
            add_rows(self.engine, model, *rows)
            self.fed[model] += len(rows)
        until(lambda: self.effects_so_far() > before + tenth)

    def effects_so_far(self):
        with self.engine.connect() as connection:
            return connection.scalar(select(func.max(Effect.id))) or 0

    def replace(self, ending):
        place = self.random.randrange(3)
        victim = self.workers[place]
        victim.send_signal(ending)
        assert victim.wait(60) == (0 if ending == signal.SIGTERM else -ending), victim.log.read_text()[-3000:]
        self.workers[place] = self.processes.wait_until_up(self.start(place))

    def kill(self):
        self.replace(signal.SIGKILL)

    def terminate(self):
        self.replace(signal.SIGTERM)

    def freeze(self):
        victim = self.random.choice(self.workers)
        victim.send_signal(signal.SIGSTOP)
        time.sleep(2 * LEASE)
        victim.send_signal(signal.SIGCONT)

    def restart(self):
        self.server.stop()
        self.server.start()

    def cut(self):
        self.proxy.cut()

    def hang(self):
        self.proxy.hang()

    def lose_statement(self):
        self.proxy.break_at(lambda step: step[1].startswith("UPDATE"), lose_reply=False)
        self.proxy.sprung.wait(2)

    def lose_reply(self):
        self.proxy.break_at(lambda step: step[0].startswith("UPDATE") and step[1] == "COMMIT", lose_reply=True)
        self.proxy.sprung.wait(2)

    def refuse(self):
        self.proxy.admits = False
        self.proxy.cut()
        time.sleep(self.random.uniform(0.25, 1.25) * LEASE)
        self.proxy.admits = True

    def lock(self):
        """As a migration would."""
        table = self.random.choice(list(self.fed)).__tablename__
        with self.engine.connect() as connection:
            connection.exec_driver_sql(LOCKS[self.engine.name].format(table))
            time.sleep(self.random.uniform(0.25, 1.5) * LEASE)
            connection.invalidate()

    def doubled(self):
        return [what for what, count in Counter(effects(self.engine)).items() if count > 1]

    def unfinished_rows(self):
        counts = (select(func.count()).where(each.job_state.in_(["pending", "running"])) for each in self.fed)
        with self.engine.connect() as connection:
            return sum(map(connection.scalar, counts))

    def check(self):
        while left := self.unfinished_rows():  # The backlog may be long, but it must keep shrinking.
            until(lambda left=left: self.unfinished_rows() < left, 120, pause=0.5)
        assert self.doubled() == [], "an effect was doubled"
        assert all(states(self.engine, each) == {"done": rows} for each, rows in self.fed.items()), "a row is not done"
        self.check_effects(grouped(map(str.split, effects(self.engine)), itemgetter(0)))
        self.check_groups()
        self.check_schedule()

    def check_effects(self, by_kind):
        models = {"message": Message, "task": Task, "delivery": Delivery, "render": Invoice, "mail": Invoice}
        assert all(len(by_kind[kind]) == self.fed[model] for kind, model in models.items()), "an effect was lost"
        for stream in grouped(by_kind["delivery"], itemgetter(2)).values():
            assert (ids := [int(each[1]) for each in stream]) == sorted(ids), "a stream is out of order"
        renewals = grouped(by_kind["renewal"], itemgetter(2)).values()
        steps = [{int(later[1]) - int(earlier[1]) for earlier, later in itertools.pairwise(each)} for each in renewals]
        assert steps == [{1}] * SUBSCRIPTIONS, "a period was dropped"

    def check_groups(self):
        with self.engine.connect() as connection:
            messages = connection.execute(select(Message.id, Message.note, Message.job_finished_at)).all()
        assert all((note == "changed") == (id % 3 == 0) for id, note, _ in messages), "a row's own change was lost"
        # The rows of a group have one finishing time.
        assert max(Counter(finished_at for *_, finished_at in messages).values()) > 2, "no group was written"

    def check_schedule(self):
        pool = Deadpool(self.engine, [jobs.Tick()])
        until(lambda: pool.status()[0].workers == 3 and pool.health().ok)  # They recovered unaided.
        self.processes.stop(*self.workers)
        ledger = sorted(pool.occurrences(limit=10**6), key=lambda row: row.scheduled_for)
        for earlier, later in itertools.pairwise(ledger):
            assert later.scheduled_for - (earlier.missed_until or earlier.scheduled_for) == seconds(0.25)
        ticks = sum(what.startswith("Tick") for what in effects(self.engine))
        assert ticks == sum(row.state == "done" for row in ledger) > 0
        pool.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["postgres", "mysql", "sqlite"])
    for name, default in (("--rows", 100_000), ("--faults", 200), ("--seed", 0)):
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("--without-guard", action="store_true", help="sabotage the workers, to see the soak fail")
    given, began = parser.parse_args(), time.monotonic()
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        server = None if given.kind == "sqlite" else stack.enter_context(servers.running(given.kind))
        url = stack.enter_context(fresh_database(given.kind, folder, server and server.url))
        prepare = [jobs.remove_guard] if given.without_guard else []
        soak = stack.enter_context(Soak(url, folder, server, given.seed, prepare))
        soak.run(given.rows, given.faults)
        soak.check()
    took = time.monotonic() - began
    print(f"{given.kind}: {soak.fed.total():,} rows exactly once in {took:.0f} s, through {dict(soak.faults)}")


if __name__ == "__main__":
    main()
