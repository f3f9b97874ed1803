import html
import re
import uuid
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import insert
from starlette.applications import Starlette
from starlette.routing import Mount

from deadpool import AfterEach, AtMost, CatchUp, Daily, Retry
from deadpool.web import dashboard
from tests.web.jobs import SCRIPT, Base, Flaky, Receipt, Receipts, Steady, Upload, Uploads

PAST = datetime(2024, 1, 1, tzinfo=UTC)


def words(response):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


def addresses(response, page):
    """The links and form actions that lead to a page."""
    return [html.unescape(each) for each in re.findall(rf'(?:href|action)="([^"]*/{page}\?[^"]*)"', response.text)]


def add_rows(engine, model, *rows):
    Base.metadata.create_all(engine)
    with engine.begin() as connection:
        connection.execute(insert(model), rows)


def test_the_overview_shows_schedules_backlogs_and_problems(make_pool, visit):
    daily, gap = Daily("07:00", tz="Europe/Amsterdam"), AfterEach(timedelta(minutes=5))
    pool = make_pool(Steady().using(repeat=daily), Flaky().using(repeat=gap))
    pool.submit("Steady", at=PAST)
    text = words(visit(dashboard(pool)).get("/"))
    assert "daily at 07:00 (Europe/Amsterdam) due now never 1 0" in text
    assert "5 minutes after each run" in text
    assert "Steady has overdue work and no live worker" in text


def test_a_backlog_does_not_hide_recent_outcomes(make_pool, visit):
    pool = make_pool(Flaky())
    failed = pool.trigger("Flaky")
    pool.drain()
    for _ in range(45):
        pool.submit("Flaky")
    assert addresses(visit(dashboard(pool)).get("/"), "row") == [f"/row?job=Flaky&id={failed}"]


def test_the_job_page_shows_the_policy(make_pool, visit):
    job = Steady().using(
        repeat=Daily("07:00", tz="UTC").during(end=PAST),
        failure=Retry(5, wait=timedelta(seconds=30), on=(OSError, KeyError)),
        concurrency=AtMost(2, key="bank", wait=True),
        misfire=CatchUp(3),
    )
    page = visit(dashboard(make_pool(job))).get("/job?job=Steady")
    assert "up to 5 attempts, 30 seconds apart, on OSError or KeyError" in words(page)
    assert "at most 2, shared as bank; others wait" in words(page)
    assert "run the latest 3 of those over 1 minute late" in words(page)


def test_the_job_page_shows_a_bar_for_each_run(make_pool, visit):
    pool = make_pool(job := Steady().using(repeat=Daily("07:00", tz="UTC").during(end=PAST)))
    pool.backfill(job, PAST - timedelta(3), PAST)
    pool.drain()
    assert visit(dashboard(pool)).get("/job?job=Steady").text.count("<rect") == 3


def test_history_is_filtered_by_state_and_local_time(make_pool, visit):
    pool = make_pool(Steady().using(repeat=Daily("07:00", tz="Asia/Tokyo")))
    ids = pool.backfill("Steady", PAST, PAST + timedelta(4))
    pool.cancel("Steady", ids[0])
    client = visit(dashboard(pool))

    def shown(**filters):
        page = client.get("/job", params={"job": "Steady", **filters})
        return [int(each.rpartition("=")[2]) for each in addresses(page, "row")]

    assert shown(state="cancelled", since="", until="") == [ids[0]]
    assert shown(since="2024-01-03", until="2024-01-04") == [ids[2], ids[1]]


def test_an_ambiguous_date_in_a_filter_is_refused(make_pool, visit):
    refused = visit(dashboard(make_pool(Steady()))).get("/job?job=Steady&since=01/02/2024")
    assert refused.status_code == 400 and "is ambiguous" in words(refused)


def test_the_backlog_is_shown_by_tenant_as_text(make_pool, visit, engine):
    add_rows(engine, Upload, *({"path": str(n), "folder": folder} for n, folder in enumerate([SCRIPT, SCRIPT, None])))
    assert f"Backlog by tenant {SCRIPT} 2 (none) 1" in words(
        visit(dashboard(make_pool(Uploads()))).get("/job?job=Uploads")
    )


def test_errors_and_payloads_stay_text(make_pool, visit):
    pool = make_pool(Flaky())
    id = pool.submit("Flaky", [SCRIPT, "\ud800"])
    pool.drain()
    page = visit(dashboard(pool)).get(f"/row?job=Flaky&id={id}")
    assert SCRIPT not in page.text
    assert f"ValueError: {SCRIPT}" in words(page) and f'[ "{SCRIPT}", "\\ud800" ]' in words(page)


@pytest.mark.parametrize("id", ["a/../b c?d=1&e#f%2F+", "..", '"><b>\n\u00e9', uuid.UUID(int=7)], ids=repr)
def test_any_name_and_id_can_be_followed_and_cancelled_under_a_mount(make_pool, visit, engine, id):
    model, key, job = (Upload, "path", Uploads()) if isinstance(id, str) else (Receipt, "id", Receipts())
    add_rows(engine, model, {key: id})
    job = job.using(name='eu/<b>"files" & more?')
    pool = make_pool(job)
    client = visit(Starlette(routes=[Mount("/ops/jobs", dashboard(pool))]))
    page = client.get("/ops/jobs/")
    for step in ("job", "row"):
        page = client.get(addresses(page, step)[0])
        assert page.status_code == 200 and "<b>" not in page.text
    assert "cancelled" in words(client.post(addresses(page, "cancel")[0]))
    assert pool.get(job, id).state == "cancelled"
    assert client.get(re.search(r'"(\S+style.css)"', page.text)[1]).status_code == 200


def test_buttons_pause_and_resume_a_job(make_pool, visit):
    pool = make_pool(Flaky())
    client = visit(dashboard(pool))
    page = client.post(addresses(client.get("/"), "pause")[0])
    assert pool.status()[0].paused
    client.post(addresses(page, "resume")[0])
    assert not pool.status()[0].paused


def test_a_button_retries_every_failure_of_a_paused_job(make_pool, visit):
    pool = make_pool(Flaky())
    pool.submit("Flaky")
    pool.submit("Flaky")
    pool.drain()
    client = visit(dashboard(pool))
    page = client.post(addresses(client.get("/"), "pause")[0])
    client.post(addresses(page, "retry-failed")[0])
    [status] = pool.status()
    assert (status.pending, status.failed) == (2, 0)


def test_mistakes_are_explained(make_pool, visit):
    pool = make_pool(Steady())
    id = pool.trigger("Steady")
    pool.drain()
    client = visit(dashboard(pool))
    for response, code, text in [
        (client.get("/job?job=Stedy"), 404, "did you mean Steady?"),
        (client.get("/row?job=Steady&id=x"), 404, "no row with the id 'x'"),
        (client.post(f"/retry?job=Steady&id={id}"), 409, "use trigger"),
    ]:
        assert response.status_code == code and text in words(response)


def test_a_database_that_cannot_be_opened_is_explained(make_pool, visit, tmp_path):
    page = visit(dashboard(make_pool(Steady(), database=f"sqlite:///{tmp_path}/missing/app.db"))).get("/")
    assert page.status_code == 503 and "unable to open database file" in words(page)
