import pytest


@pytest.fixture
def database():
    """The URL of an empty database for each test. It may as well be one on your own server."""
    return "sqlite://"
