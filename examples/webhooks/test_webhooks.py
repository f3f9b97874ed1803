"""Run with `python -m pytest` from this folder. The requests are real, and the clock is simulated."""

import threading
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from webhooks import Deliver, Delivery, Endpoint, enable

from deadpool.testing import Simulation

START, HOUR, DAY = datetime(2030, 1, 1, tzinfo=UTC), timedelta(hours=1), timedelta(days=1)


class Receiver(BaseHTTPRequestHandler):
    """Gives the answers that a test has queued for a path, and after those accepts everything."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        queued = self.server.answers[self.path]
        status, headers = queued.pop(0) if queued else (204, {})
        self.server.requests[self.path].append((body, status, self.headers["Idempotency-Key"]))
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.answers, server.requests = defaultdict(list), defaultdict(list)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def sim(server, database):
    with Simulation([Deliver()], start=START, database=database, raise_errors=False) as sim:
        with sim.session() as session, session.begin():
            session.add_all(Endpoint(id=id, url=f"http://127.0.0.1:{server.server_port}/{id}") for id in (1, 2, 3))
        yield sim


def send(sim, endpoint, bodies, account=1):
    with sim.session() as session, session.begin():
        session.add_all(Delivery(account_id=account, endpoint_id=endpoint, body=body) for body in bodies)


def accepted(server, endpoint):
    return "".join(body for body, status, *_ in server.requests[f"/{endpoint}"] if status == 204)


def test_an_endpoint_gets_its_deliveries_in_order_through_failures(sim, server):
    server.answers["/1"] = [(500, {}), (204, {}), (503, {}), (503, {})]
    send(sim, 1, "1234")
    sim.advance(HOUR)
    assert "".join(body for body, *_ in server.requests["/1"]) == "1122234"
    assert len({key for _, _, key in server.requests["/1"]}) == 4


@pytest.mark.parametrize("retry_after", ["3600", format_datetime(START + HOUR, usegmt=True)])
def test_retry_after_holds_the_account_and_no_other(sim, server, retry_after):
    server.answers["/1"] = [(429, {"Retry-After": retry_after})]
    send(sim, 1, "12")
    sim.advance(timedelta(minutes=1))
    send(sim, 2, "3")
    send(sim, 3, "4", account=2)
    sim.advance(timedelta(minutes=58))
    assert [accepted(server, each) for each in (1, 2, 3)] == ["", "", "4"]
    sim.advance(timedelta(minutes=1))
    assert [accepted(server, each) for each in (1, 2, 3)] == ["12", "3", "4"]


@pytest.mark.parametrize("answers", [[(500, {})] * 12, [(410, {})]])
def test_a_dead_endpoint_is_disabled_and_catches_up_when_it_is_enabled(sim, server, answers):
    server.answers["/1"] = list(answers)
    send(sim, 1, "123")
    send(sim, 2, "4")
    sim.advance(DAY)
    assert (len(server.requests["/1"]), accepted(server, 1), accepted(server, 2)) == (len(answers), "", "4")
    with sim.session() as session:
        endpoint = session.get(Endpoint, 1)
        assert not endpoint.is_enabled
        enable(sim.pool, session, endpoint)
    sim.advance(HOUR)
    assert accepted(server, 1) == "123"
