"""What is wrong, as seen from one process."""

from collections.abc import Collection

from deadpool.executor.launch import Launch
from deadpool.model.errors import UsageError
from deadpool.model.spec import Spec
from deadpool.model.text import headline
from deadpool.store import inspection, registry, status
from deadpool.store.schema import Schema


def problems(schema: Schema, specs: Collection[Spec], launch: Launch | None) -> list[str]:
    """A sentence for each problem of the worker here, of the other workers, and of the database."""
    service = launch.service if launch else None
    found = service.worker.problems() if service else [launch.problem] if launch and launch.problem else []
    try:
        database = schema.open(specs)
        peers = registry.peers(database)
        served = {job for peer in peers for job in peer.jobs}
        found += inspection.hidden_rows(database, specs)
        unserved = status.statuses(database, [spec for spec in specs if spec.name not in served], peers)
    except UsageError as error:
        return [*found, str(error)]
    except Exception as error:
        return [*found, f"the database is unreachable: {headline(error)}"]
    here, names = service and service.worker.setting.worker, {spec.name for spec in specs}
    found += [problem for peer in peers if peer.id != here and names & set(peer.jobs) for problem in peer.problems]
    overdue = [each for each in unserved if (each.lag or each.running) and not each.paused]
    return found + [f"{each.name} has overdue work and no live worker" for each in overdue]
