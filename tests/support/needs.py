"""What a test needs of the machine. Without it the test is skipped, or under DEADPOOL_TEST_ALL fails."""

import os

import pytest

from tests.support.databases import SERVERS


def need(thing, otherwise):
    if not thing:
        (pytest.fail if os.environ.get("DEADPOOL_TEST_ALL") else pytest.skip)(otherwise)
    return thing


def available(kind):
    if kind in SERVERS:
        need(os.environ.get(SERVERS[kind]), f"{SERVERS[kind]} is not set")
    return kind
