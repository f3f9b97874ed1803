"""A job's policy, read once and checked as a whole, and a pool's jobs by name."""

import difflib
import inspect
import pickle
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import UTC, tzinfo
from typing import Any, get_args

from sqlalchemy import inspect as inspect_mapping
from sqlalchemy.orm import Mapper

from deadpool.model import validation
from deadpool.model.errors import NotFound, PolicyError, Refused
from deadpool.model.intent import Intent, check_stage, misspellings
from deadpool.model.job import BaseJob, IntentJob, Job
from deadpool.model.optional_policies import optional_policy
from deadpool.model.payloads import PayloadMismatch, TypedPayloads, payloads_of
from deadpool.model.policies import AfterEach, CatchUp, Deadline, Misfire, Rate, Stage, Streams, Unique
from deadpool.schedules import Schedule, zone_of

JobRef = BaseJob | type[BaseJob] | str
Hook = Callable[..., Any]


class Spec:
    """What the store and the executor know of a job.

    `model` is None for a job whose rows are in the ledger. A hook is None unless the job has written its own.
    """

    def __init__(self, job: BaseJob) -> None:
        if not isinstance(job, Job | IntentJob):
            fix = f"an instance: {job.__name__}()" if isinstance(job, type) else "an instance of a Job or IntentJob"
            raise PolicyError(f"jobs holds {job!r}; use {fix}")
        kind = Job if isinstance(job, Job) else IntentJob
        validation.check_instance(job, kind)
        self.job: Any = job
        self.name, self.delay, self.timeout, self.keep = job.name, job.delay, job.timeout, job.keep
        self.concurrency, self.recoveries, self.isolation = job.concurrency, job.recoveries, job.isolation
        self.repeat: Schedule | AfterEach | None = job.repeat
        self.misfire: Misfire | None = optional_policy(job, "misfire")
        """None only for an IntentJob, whose row then runs the instant that it was waiting for."""
        self.catches_up = isinstance(self.misfire, CatchUp)
        self.catches_up_after_pause = isinstance(self.misfire, CatchUp) and self.misfire.after_pause
        self.deadline: Deadline | None = optional_policy(job, "deadline")
        self.expires_after = self.deadline.within if self.deadline and self.deadline.expire else None
        self.rate: Rate | None = None if isinstance(job, Job) else job.rate
        self.batch_size = IntentJob.batch_size if isinstance(job, Job) else job.batch_size
        self.model = None if isinstance(job, Job) else _model_of(job)

        self.priority: int = getattr(optional_policy(job, "priority"), "n", 0)
        self.unique: Unique | None = optional_policy(job, "unique")
        self.stage: Stage | None = optional_policy(job, "stage")
        self.streams: Streams | None = optional_policy(job, "streams")
        if self.model and self.model.__stream__:
            self.streams = self.streams or Streams()
        self.other_stages: dict[object, Spec] = {}
        """The pool's other jobs on the same table, by their stages' values."""

        def own(name: str) -> Hook | None:
            if not (hasattr(kind, name) and validation.declares(job, kind, name)):
                return None
            return lambda *arguments: getattr(job, name)(*arguments)  # Looked up late, so that a test can patch it.

        self.perform, self.perform_batch, self.may_run = own("perform"), own("perform_batch"), own("may_run")
        self.handle_failure, self.gave_up = own("handle_failure"), own("gave_up")
        self.eligible, self.order, self.quota = own("eligible"), own("order"), own("quota")
        self.recurrence, self.archive = own("recurrence"), own("archive")

        self.around_attempt: Hook | None = None
        if validation.has_around_attempt(job):
            self.around_attempt = lambda run: self.job.around_attempt(run)
        self.payloads = payloads_of(self.name, type(job), Job)
        self.has_typed_payload = isinstance(self.payloads, TypedPayloads)
        self.batched = self.perform_batch is not None
        self.is_async = inspect.iscoroutinefunction(getattr(job, "perform_batch" if self.batched else "perform"))
        self.zone: tzinfo = zone_of(self.repeat) if isinstance(self.repeat, Schedule) else UTC
        self.shared_key = self.concurrency.key if self.concurrency else None
        self.limit_keys = self._limit_keys()
        self.has_plan = self.model is None
        """Whether the planner makes rows for this job from its `repeat`, if it has one."""
        self.is_scheduled = self.has_plan and self.repeat is not None
        self.skip_on_overlap = bool(self.has_plan and self.concurrency and not self.concurrency.wait)
        self.schedules_new_rows = bool(self.model and (self.delay or self.repeat or self.recurrence))
        """Whether a new row must be given its first instant before it can be claimed."""
        self.has_hooks_after_failure = bool(self.handle_failure or self.gave_up or self.recurrence)
        self.warnings = validation.disguised_hooks(job, kind) + validation.ignored_names(job)
        if self.model:
            self.warnings += misspellings(self.model, "__stream__", "__stage__")
        if problem := self._contradiction() or self._misplaced_policy():
            raise PolicyError(f"{self.name} {problem}")
        if self.model and self.stage:
            check_stage(self.model, self.stage.value, f"{self.name}'s stage")

    def _contradiction(self) -> str | None:
        if not (self.perform or self.perform_batch):
            return "has no perform method; write one"
        if self.perform and self.perform_batch:
            return "has both perform and perform_batch; keep one"
        if self.model and self.misfire and not self.recurrence:
            return f"has misfire = {self.misfire!r} but no recurrence; write that method, or remove misfire"
        if self.expires_after and self.catches_up:
            return "has a Deadline with expire, which would skip what its CatchUp is to run; remove one of them"
        if not self.model and self.misfire != Job.misfire and self.repeat is None:
            return f"has misfire = {self.misfire!r} but no repeat; set repeat or remove misfire"
        if self.model and isinstance(self.repeat, AfterEach):
            return f"has repeat = {self.repeat!r}, which cannot apply to rows; use a schedule, or recurrence()"
        if self.model and self.quota and self.model.__tenant__ is None:
            return f"has a quota but no tenants; set {self.model.__name__}.__tenant__ to a column's name"
        if self.archive and self.keep is None:
            return "has an archive method but keep is None, so it would never be called; set keep"
        if (
            self.around_attempt
            and not self.is_async
            and inspect.isasyncgenfunction(inspect.unwrap(self.job.around_attempt))
        ):
            return "has an async around_attempt but a plain perform; use contextlib.contextmanager"
        if self.repeat and isinstance(self.payloads, TypedPayloads) and not self.takes_no_payload:
            return f"has a repeat, whose runs have no payload; write Job[{self.payloads.type_name} | None]"
        return None

    def _misplaced_policy(self) -> str | None:
        model = self.model
        if model is None:
            return (
                "has a stage or streams, which only an IntentJob can; remove it" if self.stage or self.streams else None
            )
        if self.unique:
            return "has unique, which only a Job can; to run a row once for a burst of edits, use pool.rerun"
        if self.stage and model.__stage__ is None:
            return f"has a stage, but its rows have none; set {model.__name__}.__stage__ to a column's name"
        if model.__stage__ and not self.stage:
            return f'works on {model.__name__}, whose rows have stages; give it one, such as stage = Stage("render")'
        if self.streams and model.__stream__ is None:
            return f"has streams, but its rows have none; set {model.__name__}.__stream__ to a column's name"
        if self.streams and self.recurrence:
            return "has a recurrence, and a row that never ends would hold its stream for ever; remove one of them"
        return None

    def job_of_stage(self, value: object) -> "Spec | None":
        return self if self.stage and self.stage.value == value else self.other_stages.get(value)

    @property
    def takes_no_payload(self) -> bool:
        with suppress(PayloadMismatch):
            self.payloads.from_stored(None)
            return True
        return False

    def _limit_keys(self) -> list[str]:
        """The names of the rows in deadpool_limits that a claim must lock. That of `concurrency` is last."""
        shared = self.shared_key
        own = self.rate or self.quota or self.streams or self.unique or (self.concurrency and not shared)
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


def read_specs(jobs: Iterable[BaseJob]) -> dict[str, Spec]:
    """Read the jobs of one pool into specs by name, checked against each other."""
    if not isinstance(jobs, Iterable):
        raise PolicyError(f"jobs is {jobs!r}; use a list of instances, such as [UpdateRates()]")
    specs: dict[str, Spec] = {}
    tables: dict[object, list[Spec]] = {}
    keys: dict[str, tuple[str, int]] = {}
    for spec in map(Spec, jobs):
        if specs.setdefault(spec.name, spec) is not spec:
            raise PolicyError(f'two jobs are named {spec.name!r}; register one as job.using(name="...")')
        if spec.model:
            for other_spec in tables.setdefault(spec.model, []):
                _share_table(other_spec, spec)
            tables[spec.model].append(spec)
        if (limit := spec.concurrency) and limit.key:
            other, n = keys.setdefault(limit.key, (spec.name, limit.n))
            if n != limit.n:
                raise PolicyError(
                    f"{other} and {spec.name} share the key {limit.key!r} but allow {n} and {limit.n}; use one number"
                )
    return specs


def _share_table(first: Spec, second: Spec) -> None:
    assert first.model is not None
    if first.stage is None or second.stage is None or first.stage == second.stage:
        rule = "one stage has one job" if first.stage else "one table has one job, unless it has a __stage__"
        raise PolicyError(f"{first.name} and {second.name} both work on {first.model.__name__}; {rule}")
    first.other_stages[second.stage.value], second.other_stages[first.stage.value] = second, first


def find_spec(specs: Mapping[str, Spec], job: JobRef) -> Spec:
    """The job that an instance, a class or a name stands for."""
    if isinstance(job, type):
        found = [spec for spec in specs.values() if type(spec.job) is job]
        found = found or [spec for spec in specs.values() if isinstance(spec.job, job)]
        if len(found) > 1:
            raise Refused(f"{job.__name__} is registered as {', '.join(each.name for each in found)}; name one")
        if found:
            return found[0]
    name = job.__name__ if isinstance(job, type) else str(getattr(job, "name", job)).strip()
    if name in specs and not isinstance(job, type):
        return specs[name]
    by_lower = {known.lower(): known for known in specs}
    near = [by_lower[each] for each in difflib.get_close_matches(name.lower(), by_lower, 1)]
    hint = f"did you mean {near[0]}?" if near and near[0] != name else f"it has {', '.join(specs) or 'none'}"
    raise NotFound(f"the pool has no job {name!r}; {hint}")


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
