"""The dashboard's pages and buttons. They are not async, so the database is never asked on the event loop."""

from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from deadpool.frontend.formatting import explain
from deadpool.frontend.parsing import read_time
from deadpool.frontend.pool_access import PoolAccess
from deadpool.model.errors import NotFound, Refused
from deadpool.model.intent import ENDED, STATES
from deadpool.model.records import Occurrence
from deadpool.model.spec import Spec
from deadpool.pool import Deadpool
from deadpool.web.policy import policy_of
from deadpool.web.rendering import TEMPLATES, link

STRIP, CHART, HISTORY, TENANTS = 20, 60, 50, 10


class Pages:
    def __init__(self, pool: Deadpool, read_only: bool) -> None:
        self._pool, self._access, self._read_only = pool, PoolAccess(pool), read_only

    def overview(self, request: Request) -> Response:
        specs = self._access.specs
        jobs = [(specs[job.name], job, self._outcomes(job.name, STRIP)) for job in self._pool.status()]
        return self._render(request, "overview", jobs=jobs, problems=self._pool.health().problems)

    def job(self, request: Request) -> Response:
        spec = self._spec(request)
        filters = {name: request.query_params.get(name, "") for name in ("state", "since", "until")}
        try:
            history, refusal = self._history(spec, **filters), None
        except Refused as error:
            history, refusal = [], explain(error)
        return self._render(
            request,
            "job",
            400 if refusal else 200,
            spec=spec,
            status=self._access.only([spec.name]).status()[0],
            policy=policy_of(spec),
            timed=[] if spec.model else [row for row in self._outcomes(spec.name, CHART) if row.started_at],
            tenants=self._access.backlog_by_tenant(spec, TENANTS),
            states=STATES,
            filters=filters,
            refusal=refusal,
            history=history[:HISTORY],
            more=len(history) > HISTORY,
        )

    def row(self, request: Request) -> Response:
        spec = self._spec(request)
        return self._render(request, "row", spec=spec, row=self._pool.get(spec.name, _id(request)))

    def trigger(self, request: Request) -> Response:
        job = self._spec(request).name
        return _go(request, "row", job=job, id=self._pool.trigger(job))

    def retry(self, request: Request) -> Response:
        job = self._spec(request).name
        self._pool.retry(job, _id(request))
        return _go(request, "row", job=job, id=_id(request))

    def cancel(self, request: Request) -> Response:
        job = self._spec(request).name
        self._pool.cancel(job, _id(request))
        return _go(request, "row", job=job, id=_id(request))

    def retry_failed(self, request: Request) -> Response:
        job = self._spec(request).name
        self._pool.retry_failed(job)
        return _go(request, "job", job=job)

    def pause(self, request: Request) -> Response:
        job = self._spec(request).name
        self._pool.pause(job)
        return _go(request, "job", job=job)

    def resume(self, request: Request) -> Response:
        job = self._spec(request).name
        self._pool.resume(job)
        return _go(request, "job", job=job)

    def problem(self, request: Request, error: Exception) -> Response:
        code = 404 if isinstance(error, NotFound) else 409 if isinstance(error, Refused) else 503
        heading = {404: "Not found", 409: "Refused", 503: "Unavailable"}[code]
        return self._render(request, "problem", code, heading=heading, message=explain(error))

    def _spec(self, request: Request) -> Spec:
        return self._access.spec(request.query_params.get("job", ""))

    def _history(self, spec: Spec, state: str, since: str, until: str) -> list[Occurrence]:
        start = read_time(since, spec.zone) if since else None
        end = read_time(until, spec.zone, end=True) if until else None
        return self._pool.occurrences(spec.name, state=state or None, since=start, until=end, limit=HISTORY + 1)

    def _outcomes(self, job: str, count: int) -> list[Occurrence]:
        """The latest rows that have ended, oldest first."""
        newest = self._pool.occurrences(job, limit=2 * count)
        ended = [row for row in newest if row.state in ENDED]
        if len(ended) < count and len(newest) == 2 * count:  # A backlog is in front of them.
            ended = [row for state in ENDED for row in self._pool.occurrences(job, state=state, limit=count)]
        return sorted(ended, key=lambda row: row.finished_at or row.due_at, reverse=True)[:count][::-1]

    def _render(self, request: Request, page: str, code: int = 200, /, **values: Any) -> Response:
        shared = {"link": partial(link, request), "read_only": self._read_only, "live": request.method == "GET"}
        return HTMLResponse(TEMPLATES.get_template(f"{page}.html").render(shared | values), code)


def _id(request: Request) -> str:
    return request.query_params.get("id", "")


def _go(request: Request, page: str, **query: object) -> Response:
    return RedirectResponse(link(request, page, **query), 303)
