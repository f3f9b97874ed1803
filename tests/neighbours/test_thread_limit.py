"""For a while the process may start no further thread, as at a container's limit on processes."""

import threading

import pytest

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


def test_abandoned_code_whose_session_could_not_be_revoked_commits_nothing(make_pool, engine, to_refuse):
    (pool := make_pool(deaf := Deaf())).start()
    to_refuse.append("deadpool-revoke")
    id = pool.submit(Deaf)
    until(lambda: not to_refuse)
    deaf.returns()
    reaches(pool, Deaf, id, "failed")
    assert not effects(engine)
