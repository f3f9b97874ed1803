import shutil
import socket

import pytest
from playwright.sync_api import expect, sync_playwright
from starlette.applications import Starlette
from starlette.routing import Mount

from deadpool.web import dashboard
from deadpool.web.server import in_background
from tests.support.needs import need
from tests.support.waiting import PATIENCE, reaches
from tests.web.jobs import SCRIPT, Flaky

REFRESH = 5000


@pytest.fixture(scope="module")
def browser():
    chromium = need(shutil.which("chromium") or shutil.which("chromium-browser"), "there is no chromium on PATH")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=chromium, args=["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        )


@pytest.fixture
def pool(make_pool):
    return make_pool(Flaky())


@pytest.fixture
def page(browser, pool):
    """The overview of a mounted dashboard with a token. The page's timers fire only when the test says so."""
    app = Starlette(routes=[Mount("/jobs", dashboard(pool, token="sesame"))])
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        in_background(app, listener),
        browser.new_context(http_credentials={"username": "ops", "password": "sesame"}) as context,
    ):
        page = context.new_page()
        page.clock.install(time=0)
        page.clock.pause_at(3600)
        page.goto(f"http://127.0.0.1:{listener.getsockname()[1]}/jobs/")
        yield page


def test_an_operator_triggers_a_job_reads_its_error_and_retries_it(page, pool):
    pool.start()
    with page.expect_navigation():
        page.get_by_role("button", name="Trigger").click()
    [row] = pool.occurrences()
    reaches(pool, "Flaky", row.id, "failed")
    page.reload()
    expect(page.locator("pre")).to_contain_text(f"ValueError: {SCRIPT}")
    assert page.title() == f"Flaky {row.id} \u00b7 Deadpool" and page.locator("main script").count() == 0
    with page.expect_navigation():
        page.get_by_role("button", name="Retry").click()
    assert reaches(pool, "Flaky", row.id, "done").attempt == 2


def test_a_page_refreshes_itself_but_keeps_what_is_being_typed(page, pool):
    with page.expect_navigation():
        page.get_by_role("link", name="Flaky").click()
    pool.pause("Flaky")
    page.clock.run_for(REFRESH)
    expect(page.get_by_role("button", name="Resume")).to_be_visible()
    page.get_by_label("Since").fill("2026-01")
    page.get_by_label("Since").blur()
    page.clock.run_for(REFRESH)
    expect(page.get_by_text("not updating")).to_be_visible()
    expect(page.get_by_label("Since")).to_have_value("2026-01")
