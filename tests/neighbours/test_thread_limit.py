"""For a while the process may start no further thread, as at a container's limit on processes."""

import threading

import pytest
from sqlalchemy import select

from tests.support.app import Task, add, effects, states
from tests.support.scripted import Blocking, Each
from tests.support.waiting import PATIENCE, reaches, seconds, until


@pytest.fixture
def to_refuse(monkeypatch):
    """A list of threads' names. Each is taken off it by one start that fails."""
    names, start = [], threading.Thread.start

    def start_unless_refused(thread):
        try:
            names.remove(thread.name)
        except ValueError:
            return start(thread)
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", start_unless_refused)
    return names


class Deaf(Blocking):
    """Ignores its timeout, and so is abandoned. With no limit, its row fails at once and not when the code returns."""

    timeout, concurrency = seconds(1), None

    def returns(self):
        self.release.set()
        assert self.exited.wait(PATIENCE)
        self.release.clear()
        self.exited.clear()


def test_a_call_that_got_no_thread_is_made_later(make_pool, engine, to_refuse):
    add(engine, Task, 3)
    to_refuse += ["deadpool-bulkhead"] * 4
    make_pool(Each()).start()
    until(lambda: states(engine, Task) == {"done": 3})
    assert not to_refuse


@pytest.mark.parametrize("comes_back", [False, True], ids=["is replaced later", "works again when it returns"])
def test_an_abandoned_thread_that_could_not_be_replaced(make_pool, to_refuse, comes_back):
    (pool := make_pool(deaf := Deaf(), threads=1)).start()
    try:
        for _ in range(2):  # The runner has one thread, and a spare one.
            to_refuse += ["deadpool-job"] * (100 if comes_back else 1)
            reaches(pool, Deaf, pool.submit(Deaf), "failed")
            if comes_back:
                deaf.returns()
    finally:
        deaf.release.set()


def test_code_whose_session_could_not_be_revoked_is_still_abandoned_and_commits_nothing(make_pool, engine, to_refuse):
    (pool := make_pool(deaf := Deaf())).start()
    to_refuse.append("deadpool-revoke")
    id = pool.submit(Deaf)
    try:
        reaches(pool, Deaf, id, "failed")
        assert not to_refuse and "was abandoned" in "".join(pool.health().problems)
    finally:
        deaf.returns()
    until(lambda: pool.health().ok)
    assert not effects(engine)


@pytest.mark.parametrize("kind", ["postgres", "mysql"], indirect=True)
def test_a_connection_is_cut_although_the_server_could_not_be_told_to_end_it(make_pool, engine, to_refuse):
    class HoldsALock(Deaf):
        def perform(self, run):
            run.session.get(Task, 1, with_for_update=True)
            super().perform(run)

    def is_free():
        with engine.begin() as connection:
            return connection.execute(select(Task.id).with_for_update(skip_locked=True)).first()

    add(engine, Task)
    to_refuse.append("deadpool-end-backend")
    (pool := make_pool(job := HoldsALock())).start()
    pool.submit(job)
    try:
        job.wait_for_start()
        until(is_free)
        assert not to_refuse
    finally:
        job.returns()
