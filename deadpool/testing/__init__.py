"""A kit for testing jobs and schedules. It needs the `testing` extra."""

try:
    import hypothesis  # noqa: F401
except ImportError as error:
    raise ImportError('deadpool.testing needs Hypothesis; pip install "deadpool-jobs[testing]"') from error

from deadpool.testing.histories import faults
from deadpool.testing.laws import check_schedule
from deadpool.testing.runs import make_run
from deadpool.testing.simulation import Simulation
from deadpool.testing.strategies import instants, schedules, zones

__all__ = ["Simulation", "check_schedule", "faults", "instants", "make_run", "schedules", "zones"]
