"""Run with `python -m pytest` from this folder."""

from datetime import UTC, date, datetime, timedelta

import pytest
from billing import Invoice, Renew, Subscription, jobs
from sqlalchemy import select, update

from deadpool.testing import Simulation

START, DAY = datetime(2030, 1, 2, tzinfo=UTC), timedelta(days=1)


class FakeProvider:
    """Like the real one, it answers a key that it has seen as it did before."""

    def __init__(self):
        self.answers, self.charged_at, self.mails = {}, [], {}
        self.declines, self.lost_replies, self.is_down, self.now = 0, 0, False, None

    def charge(self, subscription_id, cents, *, key):
        if key not in self.answers:
            self.answers[key] = len(self.answers) >= self.declines
            self.charged_at.append(self.now())
        if self.lost_replies:
            self.lost_replies -= 1
            raise ConnectionError
        return self.answers[key]

    def mail(self, subscription_id, text, *, key):
        self.mails[key] = text

    def reconcile(self, day):
        if self.is_down:
            raise ConnectionError


@pytest.fixture
def provider():
    return FakeProvider()


@pytest.fixture
def sim(provider, database):
    with Simulation(jobs(provider), start=START, database=database, raise_errors=False) as sim:
        provider.now = lambda: sim.now
        yield sim


def subscribe(sim, day, zone="UTC"):
    with sim.session() as session, session.begin():
        session.add(Subscription(day=day, zone=zone, cents=900))
    sim.advance(timedelta(minutes=1))


def invoices(sim):
    with sim.session() as session:
        return [tuple(each) for each in session.execute(select(Invoice.starts_on, Invoice.stage).order_by(Invoice.id))]


def paid(*periods):
    return [(date(2030, month, day), "mail") for month, day in periods]


def test_each_customer_renews_on_their_own_day_and_in_their_own_zone(sim, provider):
    subscribe(sim, 31, "Pacific/Auckland")
    subscribe(sim, 10, "America/New_York")
    sim.advance(90 * DAY)
    assert invoices(sim) == paid((1, 10), (1, 31), (2, 10), (2, 28), (3, 10), (3, 31))
    assert [f"{at:%d %H:%M}" for at in provider.charged_at[:2]] == ["10 05:05", "30 11:05"]
    assert len(provider.mails) == 6


@pytest.mark.parametrize("edit", [{"day": 20}, {"zone": "America/New_York"}])
def test_a_new_day_or_zone_bills_no_month_twice(sim, edit):
    subscribe(sim, 15)
    sim.advance(13 * DAY + timedelta(hours=1))
    with sim.session() as session, session.begin():
        session.execute(update(Subscription).values(edit))
    sim.pool.reschedule(Renew, 1)
    sim.advance(40 * DAY)
    assert invoices(sim) == paid((1, 15), (2, edit.get("day", 15)))
    assert not sim.pool.occurrences(Renew, state="failed")


def test_every_month_is_billed_once_after_an_outage_of_three(sim):
    subscribe(sim, 15)
    sim.outage(95 * DAY)
    assert any(each.startswith("Renew is overdue") for each in sim.pool.health().problems)
    sim.advance(10 * DAY)
    assert invoices(sim) == paid((1, 15), (2, 15), (3, 15), (4, 15))


def test_and_after_a_pause(sim):
    subscribe(sim, 15)
    sim.pool.pause(Renew)
    sim.advance(50 * DAY)
    sim.pool.resume(Renew)
    sim.advance(DAY)
    assert invoices(sim) == paid((1, 15), (2, 15))


def test_a_crash_charges_nobody_twice(sim, provider):
    subscribe(sim, 3)
    sim.advance(DAY - timedelta(minutes=1))
    for _ in range(3):
        sim.crash_next("after")
        sim.advance(timedelta(minutes=10))
    assert invoices(sim) == paid((1, 3)) and len(provider.charged_at) == len(provider.mails) == 1


def test_nor_does_a_reply_that_is_lost(sim, provider):
    provider.lost_replies = 2
    subscribe(sim, 3)
    sim.advance(2 * DAY)
    assert invoices(sim) == paid((1, 3)) and len(provider.charged_at) == 1


@pytest.mark.parametrize(("declines", "days", "stage"), [(2, [0, 1, 3], "mail"), (9, [0, 1, 3, 7], "unpaid")])
def test_a_declined_card_is_tried_again_on_days_1_3_and_7(sim, provider, declines, days, stage):
    provider.declines = declines
    subscribe(sim, 3)
    sim.advance(20 * DAY)
    assert [(at - provider.charged_at[0]) / DAY for at in provider.charged_at] == days
    assert invoices(sim) == [(date(2030, 1, 3), stage)]


def test_a_late_reconciliation_is_a_problem_by_morning(sim, provider):
    provider.is_down = True
    sim.advance(timedelta(hours=5))
    assert sim.pool.health().ok
    sim.advance(timedelta(hours=2))
    assert [each.split(":")[0] for each in sim.pool.health().problems] == ["Reconcile is overdue"]
