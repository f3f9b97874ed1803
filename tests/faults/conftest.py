"""Here every test's database is on a server that the tests started."""

import os
from contextlib import ExitStack

import pytest

from tests.faults import servers
from tests.support.databases import fresh_database


@pytest.fixture(scope="session")
def start_server():
    with ExitStack() as stack:
        started = {}

        def start(kind, **options):
            if not servers.program(servers.PROGRAMS[kind]):
                (pytest.fail if os.environ.get("DEADPOOL_TEST_ALL") else pytest.skip)(f"{kind} is not installed")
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
