"""A job's policy, read once and checked as a whole."""

import inspect
import pickle
from datetime import UTC, tzinfo
from typing import Any, get_args

from sqlalchemy import inspect as inspect_mapping
from sqlalchemy.orm import Mapper

from deadpool.model import checks
from deadpool.model.errors import PolicyError
from deadpool.model.intent import Intent
from deadpool.model.job import IntentJob, Job
from deadpool.model.policies import AfterEach, Misfire, Rate
from deadpool.schedules import Schedule, zone_of


class Spec:
    """What the store and the executor know of a job. `model` is None for a job whose rows are in the ledger."""

    def __init__(self, job: Job | IntentJob[Any]) -> None:
        if not isinstance(job, Job | IntentJob):
            fix = f"an instance: {job.__name__}()" if isinstance(job, type) else "an instance of a Job or IntentJob"
            raise PolicyError(f"jobs holds {job!r}; use {fix}")
        kind = Job if isinstance(job, Job) else IntentJob
        checks.check_instance(job, kind)
        self.job: Any = job
        self.hooks = frozenset(hook for hook in checks.hooks_of(kind) if checks.declares(job, kind, hook))
        self.name, self.delay, self.timeout, self.keep = job.name, job.delay, job.timeout, job.keep
        self.concurrency, self.recoveries, self.isolation = job.concurrency, job.recoveries, job.isolation
        self.repeat: Schedule | AfterEach | None = job.repeat
        self.misfire: Misfire = job.misfire if isinstance(job, Job) else Job.misfire
        self.rate: Rate | None = None if isinstance(job, Job) else job.rate
        self.batch_size = IntentJob.batch_size if isinstance(job, Job) else job.batch_size
        self.model = None if isinstance(job, Job) else _model_of(job)
        self.batched = "perform_batch" in self.hooks
        self.is_async = inspect.iscoroutinefunction(getattr(job, "perform_batch" if self.batched else "perform"))
        self.zone: tzinfo = zone_of(self.repeat) if isinstance(self.repeat, Schedule) else UTC
        self.shared_key = self.concurrency.key if self.concurrency else None
        self.locks = self._locks()
        self.limited = bool(self.locks)
        self.skips_overlap = bool(self.concurrency and not self.concurrency.wait)
        # A new row of such a job must be given its first instant before it can be claimed.
        self.places_rows = bool(self.model and (self.delay or self.repeat or "recurrence" in self.hooks))
        self.warnings = checks.disguised_hooks(job, kind)
        if problem := self._contradiction():
            raise PolicyError(f"{self.name} {problem}")

    def _contradiction(self) -> str | None:
        if not self.hooks & {"perform", "perform_batch"}:
            return "has no perform method; write one"
        if self.hooks >= {"perform", "perform_batch"}:
            return "has both perform and perform_batch; keep one"
        if self.misfire != Job.misfire and self.repeat is None:
            return f"has misfire = {self.misfire!r} but no repeat; set repeat or remove misfire"
        if self.model and isinstance(self.repeat, AfterEach):
            return f"has repeat = {self.repeat!r}, which cannot apply to rows; use a schedule, or recurrence()"
        if self.model and "quota" in self.hooks and self.model.__tenant__ is None:
            return f"has a quota but no tenants; set {self.model.__name__}.__tenant__ to a column's name"
        if "archive" in self.hooks and self.keep is None:
            return "has an archive method but keep is None, so it would never be called; set keep"
        return None

    def _locks(self) -> list[str]:
        """The names of the limits that a claim must lock. That of `concurrency` is last."""
        shared = self.shared_key
        own = self.rate or "quota" in self.hooks or (self.concurrency and not shared)
        return [*([f"job:{self.name}"] if own else []), *([f"key:{shared}"] if shared else [])]

    @classmethod
    def unpickled(cls, pickled: bytes) -> "Spec":
        job, replaced = pickle.loads(pickled)
        return cls(job.using(**replaced) if replaced and not hasattr(job, "_replaced") else job)

    def pickled(self) -> bytes:
        """The job as a child process receives it."""
        try:
            # A class that pickles only its own fields would lose what `using` has replaced.
            return pickle.dumps((self.job, getattr(self.job, "_replaced", {})))
        except Exception as error:
            raise PolicyError(
                f'{self.name} has isolation = "process" but cannot be pickled ({error}); '
                "define it at module level, and open clients and locks inside perform"
            ) from error


def _model_of(job: IntentJob[Any]) -> type[Intent]:
    name = type(job).__name__
    bases = [base for cls in type(job).__mro__ for base in vars(cls).get("__orig_bases__", ())]
    named = [each for base in bases for each in get_args(base) if isinstance(each, type)]
    model = next((each for each in named if issubclass(each, Intent)), None)
    mapper = model and inspect_mapping(model, raiseerr=False)
    if model is None or not isinstance(mapper, Mapper):
        found = f"{named[0].__name__} is not a mapped class with the Intent mixin" if named else "it names no model"
        raise PolicyError(
            f"{name} has no table: {found}; write class {name}(IntentJob[Email]), with Email(Intent, Base)"
        )
    if len(mapper.primary_key) != 1:
        raise PolicyError(f"{name} works on {model.__name__}, whose primary key has several columns; give it one")
    if mapper.single or "job_state" not in mapper.local_table.c:
        raise PolicyError(f"{name} works on {model.__name__}, which shares its parent's table; use the parent class")
    return model
