"""The templates, and what they may call."""

import json
from urllib.parse import quote, urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.requests import Request

from deadpool.frontend import formatting


def link(request: Request, page: str = "", **query: object) -> str:
    """A page's address, wherever the dashboard is mounted. The Host header has no part in it."""
    return f"{quote(request.scope.get('root_path', ''))}/{page}" + (f"?{urlencode(query)}" if query else "")


def _visible(value: object) -> object:
    # Escaping leaves control characters and lone surrogates alone, and the latter cannot be encoded.
    return formatting.block_text(value) if type(value) is str else value


TEMPLATES = Environment(
    loader=PackageLoader("deadpool.web"),
    autoescape=True,
    finalize=_visible,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters.update(
    count=formatting.count_text,
    duration=formatting.duration_of,
    json=lambda value: json.dumps(value, indent=2, ensure_ascii=False),
    next_run=formatting.next_run_text,
    note=formatting.note_text,
    relative=formatting.relative_text,
    schedule=formatting.schedule_text,
    span=formatting.span_text,
    state=formatting.state_text,
    time=formatting.time_text,
)
