"""A pytest plugin that gives an example's own tests their `database`, of the kind in DEADPOOL_TEST_KIND."""

import os

import pytest

from tests.support.databases import fresh_database


@pytest.fixture
def database(tmp_path):
    with fresh_database(os.environ["DEADPOOL_TEST_KIND"], tmp_path) as url:
        yield url
