"""Here every test's database is on a server that the tests started."""

from contextlib import ExitStack

import pytest

from tests.faults import servers
from tests.support.databases import fresh_database
from tests.support.needs import need


@pytest.fixture(scope="session")
def start_server():
    with ExitStack() as stack:
        started = {}

        def start(kind, **options):
            need(servers.program(servers.PROGRAMS[kind]), f"{kind} is not installed")
            if options or kind not in started:
                started[kind] = stack.enter_context(servers.running(kind, **options))
            return started[kind]

        yield start


@pytest.fixture
def server(kind, start_server):
    return None if kind == "sqlite" else start_server(kind)


@pytest.fixture
def url(kind, server, tmp_path):
    with fresh_database(kind, tmp_path, server and server.url) as url:
        yield url
