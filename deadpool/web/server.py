"""Serving an application for the command line."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

PATIENCE = 2


def server(app: ASGIApp) -> uvicorn.Server:
    # With no log_config, uvicorn leaves the application's logging as it is.
    config = uvicorn.Config(
        app, log_config=None, log_level="warning", lifespan="off", ws="none", timeout_graceful_shutdown=PATIENCE
    )
    return uvicorn.Server(config)


@contextmanager
def in_background(app: ASGIApp, listener: socket.socket) -> Iterator[None]:
    """Serve from another thread, which leaves the signals to the worker."""
    background = server(app)
    thread = threading.Thread(target=background.run, args=([listener],), name="deadpool-http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        background.should_exit = True
        thread.join(PATIENCE)
