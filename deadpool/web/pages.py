"""The dashboard's pages. They are not async, so the database is never asked on the event loop."""

from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

from starlette.requests import Request
from starlette.responses import Response

from deadpool.frontend.formatting import explain
from deadpool.frontend.pool_access import PoolAccess
from deadpool.model.errors import NotFound, Refused
from deadpool.model.intent import CANCELLED, FAILED, PENDING, RUNNING, SKIPPED, STATES
from deadpool.model.listing import ALL_TENANTS, Page, RowFilter
from deadpool.model.records import InstantRecord, JobStatus, Occurrence
from deadpool.model.spec import Spec
from deadpool.pool import Deadpool
from deadpool.web import overview
from deadpool.web.policy import policy_of
from deadpool.web.queries import parameter, read_filter, typed_filters
from deadpool.web.rendering import Renderer

RUNS_IN_A_STRIP, RUNS_IN_A_CHART, ROWS_ON_A_PAGE, TENANTS_IN_A_CARD = 20, 60, 50, 10


class ShownRow(NamedTuple):
    """A row, with what only a further look can tell."""

    row: Occurrence
    has_dead_worker: bool
    can_be_retried: bool
    early_instant: datetime | None
    """The next instant of a recurring row, if all that a retry would do is to run that now."""


class Pages:
    def __init__(self, pool: Deadpool, render: Renderer) -> None:
        self._pool, self._access, self._render = pool, PoolAccess(pool), render

    def overview(self, request: Request) -> Response:
        jobs = overview.summaries(self._access, RUNS_IN_A_STRIP)
        health, workers = self._pool.health(), self._pool.workers()
        return self._render(request, "", jobs=jobs, concerns=overview.concerns(jobs), health=health, workers=workers)

    def workers(self, request: Request) -> Response:
        workers = self._pool.workers()
        served = {job for worker in workers for job in worker.jobs}
        unserved = [name for name in self._access.specs if name not in served]
        return self._render(request, "workers", workers=workers, unserved=unserved)

    def job(self, request: Request) -> Response:
        spec = self._spec(request)
        (job,) = overview.summaries(self._alone(spec), RUNS_IN_A_CHART)
        history = self._history(request, spec)
        return self._render(
            request,
            "job",
            400 if history["refusal"] else 200,
            spec=spec,
            job=job,
            status=job.status,
            policy=policy_of(spec),
            has_tenants=self._access.has_tenants(spec),
            **({} if history["chosen_tenants"] else self._tenants(spec, 0, TENANTS_IN_A_CARD)),
            **history,
        )

    def tenants(self, request: Request) -> Response:
        spec, typed = self._spec(request), parameter(request, "skip")
        if not self._access.has_tenants(spec):
            raise NotFound(f"{spec.name} has no tenants")
        skip = int(typed) if typed.isdecimal() and len(typed) < 10 else 0
        tenants = self._tenants(spec, skip, ROWS_ON_A_PAGE)
        return self._render(
            request, "tenants", spec=spec, status=self._status(spec), skip=skip, step=ROWS_ON_A_PAGE, **tenants
        )

    def row(self, request: Request) -> Response:
        spec = self._spec(request)
        row = self._find(spec, parameter(request, "id"))
        # A row that has moved on belongs to the job of its present stage.
        if (owner := spec.job_of_stage(row.stage)) and owner is not spec:
            spec, row = owner, self._pool.get(owner.name, row.id)
        (shown,) = self._shown(spec, [row], is_alone=True)
        return self._render(
            request,
            "row",
            spec=spec,
            shown=shown,
            status=self._status(spec),
            has_tenants=self._access.has_tenants(spec),
            stage_has_no_job=bool(spec.stage and not owner),
        )

    def _spec(self, request: Request) -> Spec:
        return self._access.spec(parameter(request, "job"))

    def _alone(self, spec: Spec) -> PoolAccess:
        return PoolAccess(self._access.only([spec.name]))

    def _status(self, spec: Spec) -> JobStatus:
        return self._alone(spec).statuses(overview.MOST_COUNTED)[0]

    def _find(self, spec: Spec, typed: str) -> Occurrence:
        """The row with just this id, or else with what is left of it without the spaces and "#" of a pasted one."""
        *likelier, tidy = dict.fromkeys((typed, typed.strip(), typed.strip().removeprefix("#").strip()))
        for id in likelier:
            with suppress(NotFound):
                return self._pool.get(spec.name, id)
        return self._pool.get(spec.name, tidy)

    def _tenants(self, spec: Spec, skip: int, most: int) -> dict[str, Any]:
        backlog = self._access.backlog_by_tenant(spec, most + 1, skip, overview.MOST_COUNTED)
        return {"backlog": backlog[:most], "has_more_tenants": len(backlog) > most}

    def _history(self, request: Request, spec: Spec) -> dict[str, Any]:
        before, refusal, failed = parameter(request, "before"), None, 0
        try:
            wanted = read_filter(request, self._access, spec)
            page = self._access.page(spec, wanted, before=before, limit=ROWS_ON_A_PAGE)
            if wanted.state in (None, FAILED):
                failed = self._access.count_failed(spec, wanted)
        except Refused as error:
            wanted, page, refusal = RowFilter(), Page([], None, "" if before else None, None), explain(error)
        return {
            "states": STATES,
            "filters": typed_filters(request),
            "chosen_tenants": [] if wanted.tenant is ALL_TENANTS else [wanted.tenant],
            "refusal": refusal,
            "page": page,
            "rows": self._shown(spec, page.rows),
            "failed": failed,
        }

    def _shown(self, spec: Spec, rows: list[Occurrence], *, is_alone: bool = False) -> list[ShownRow]:
        dead = self._access.ids_with_dead_worker(spec) if any(row.state == RUNNING for row in rows) else set()

        def shown(row: Occurrence) -> ShownRow:
            # A list has no such button for each healthy recurring row, which would cost a query for each.
            has_been_tried = bool(row.attempt or (spec.recurrence and (is_alone or row.error)))
            has_ended_badly = row.state in (FAILED, SKIPPED, CANCELLED)
            is_one_instant = row.missed == 1 or not (row.missed or row.missed_until)
            can_be_retried = is_one_instant and (has_ended_badly or (row.state == PENDING and has_been_tried))
            may_be_early = can_be_retried and spec.recurrence and not isinstance(row, InstantRecord)
            early_instant = self._access.early_instant(spec, row) if may_be_early else None
            return ShownRow(row, row.state == RUNNING and row.id in dead, can_be_retried, early_instant)

        return list(map(shown, rows))
