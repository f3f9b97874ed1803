"""The jobs of one pool, by name."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

from deadpool.model.errors import NotFound, PolicyError, Refused
from deadpool.model.job import BaseJob, IntentJob, Job
from deadpool.model.spec import Spec

JobRef = BaseJob | type[BaseJob] | str


def read_specs(jobs: Iterable[Job | IntentJob[Any]]) -> dict[str, Spec]:
    """The jobs of one pool by name, checked against each other."""
    if not isinstance(jobs, Iterable):
        raise PolicyError(f"jobs is {jobs!r}; use a list of instances, such as [UpdateRates()]")
    specs: dict[str, Spec] = {}
    tables: dict[object, Spec] = {}
    keys: dict[str, tuple[str, int]] = {}
    for spec in map(Spec, jobs):
        if specs.setdefault(spec.name, spec) is not spec:
            raise PolicyError(f'two jobs are named {spec.name!r}; register one as job.using(name="...")')
        if spec.model and (first := tables.setdefault(spec.model, spec)) is not spec:
            raise PolicyError(f"{first.name} and {spec.name} both work on {spec.model.__name__}; one table has one job")
        if (limit := spec.concurrency) and limit.key:
            other, n = keys.setdefault(limit.key, (spec.name, limit.n))
            if n != limit.n:
                raise PolicyError(
                    f"{other} and {spec.name} share the key {limit.key!r} but allow {n} and {limit.n}; use one number"
                )
    return specs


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
