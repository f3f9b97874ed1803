"""ASGI applications to serve or to mount in your own. They need the `web` extra."""

from deadpool.web.metrics import monitoring
from deadpool.web.site import dashboard

__all__ = ["dashboard", "monitoring"]
