import shutil
import socket
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

from deadpool.web import dashboard
from deadpool.web.server import in_background
from tests.support.needs import need
from tests.support.waiting import PATIENCE


@pytest.fixture(autouse=True)
def no_token(monkeypatch):
    monkeypatch.delenv("DEADPOOL_DASHBOARD_TOKEN", raising=False)


@pytest.fixture
def visit():
    """Builds a client that calls an application in this process, as a browser at `origin` would."""

    def build(app, origin="http://localhost:8420", peer="127.0.0.1"):
        return TestClient(app, base_url=origin, client=(peer, 50000), headers={"origin": origin})

    return build


# No longer than a module, since Playwright keeps an event loop running on this thread.
@pytest.fixture(scope="module")
def browser():
    # The headless shell draws no window of its own, which takes the full browser most of a second for each test.
    found = filter(None, map(shutil.which, ("chromium-headless-shell", "chromium", "chromium-browser")))
    chromium = need(next(found, None), "there is no chromium on PATH")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=chromium, args=["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        )


@pytest.fixture
def serve():
    """Serves applications on loopback as the command does, and gives each one's port."""
    with ExitStack() as stack:

        def serve(app):
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            stack.enter_context(in_background(app, listener))
            return listener.getsockname()[1]

        yield serve


@pytest.fixture
def new_page(browser):
    """Opens pages whose timers fire only when the test says so. An error of a script or of the CSP fails the test."""
    errors = []
    with ExitStack() as stack:

        def new_page(**options):
            credentials = {"username": "ops", "password": "sesame"}
            page = stack.enter_context(browser.new_context(http_credentials=credentials, **options)).new_page()
            page.set_default_timeout(PATIENCE * 1000)
            page.on("pageerror", lambda error: errors.append(error))
            page.on("console", lambda said: "Content Security Policy" in said.text and errors.append(said.text))
            page.clock.install(time=0)
            page.clock.pause_at(3600)
            return page

        yield new_page
    assert errors == []


@pytest.fixture
def browse(make_pool, serve, new_page):
    """Opens a page of a pool's dashboard, which is mounted and has a token."""

    def browse(pool, path="", **options):
        port = serve(Starlette(routes=[Mount("/jobs", dashboard(pool, token="sesame"))]))
        page = new_page(base_url=f"http://127.0.0.1:{port}/jobs/", **options)
        page.goto(path or ".")
        return page

    return browse
