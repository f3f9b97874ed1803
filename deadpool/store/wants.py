"""What a worker asks of a claim, and what it gets."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

from deadpool.model.policies import Quota
from deadpool.model.spec import Spec
from deadpool.store.outcomes import Outcome
from deadpool.store.queue import Claim, Queue


@dataclass(slots=True, eq=False)
class Want:
    """One tenant's part in a claim, and afterwards, how it fared."""

    spec: Spec
    tenant: Any
    most: int
    quota: Quota | None = None
    tenant_name: str | None = None
    """What the tenant's claims are counted under, for its quota's rate."""
    more: bool = True
    """Whether it may have further rows that could be claimed now."""
    served: bool = False
    blocked: bool = False
    """Whether a limit stopped it before its rows ran out."""
    job_is_full: bool = False
    """Whether a limit on the whole job did, which is no reason for this tenant to lose its turn."""
    free_at: datetime | None = None
    """When a rate that stopped it will let it through again."""


@dataclass(slots=True)
class Request:
    """What a worker could start: up to `rows` rows, in up to `calls` batches, for wants in order of their turn."""

    queue: Queue
    wants: Sequence[Want]
    rows: int
    calls: int
    worker: str
    """This claim's signature."""
    lease: timedelta
    recovered: bool
    """Whether the worker can take one recovered row."""


@dataclass(slots=True)
class Haul:
    """The result of a claim. Each item of `calls` is a row, or the rows of a batch."""

    calls: list[list[Claim]] = field(default_factory=list)
    skipped: list[Outcome] = field(default_factory=list)
    unplaced_since: datetime | None = None
    """The due time of the oldest candidate that is new and needs its first instant."""
