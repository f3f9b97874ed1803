"""The templates, and what they may call."""

import json
from urllib.parse import quote, urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.requests import Request

from deadpool.frontend import words


def link(request: Request, page: str = "", **query: object) -> str:
    """A page's address, wherever the dashboard is mounted. The Host header has no part in it."""
    return f"{quote(request.scope.get('root_path', ''))}/{page}" + (f"?{urlencode(query)}" if query else "")


def _visible(value: object) -> object:
    # Escaping leaves control characters and lone surrogates alone, and the latter cannot be encoded.
    return words.block_text(value) if type(value) is str else value


TEMPLATES = Environment(
    loader=PackageLoader("deadpool.web"),
    autoescape=True,
    finalize=_visible,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters.update(
    count=words.count_text,
    duration=words.duration_of,
    json=lambda value: json.dumps(value, indent=2, ensure_ascii=False),
    next_run=words.next_run_text,
    note=words.note_text,
    relative=words.relative_text,
    schedule=words.schedule_text,
    span=words.span_text,
    state=words.state_text,
    time=words.time_text,
)
