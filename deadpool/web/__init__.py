"""ASGI applications to serve or to mount in your own. They need the `web` extra."""

from deadpool.web.app import dashboard
from deadpool.web.metrics import monitoring

__all__ = ["dashboard", "monitoring"]
