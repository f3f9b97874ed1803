"""Histories of things going wrong, for `Simulation.play`."""

from datetime import timedelta
from typing import Literal, NamedTuple

from hypothesis import strategies as st


class Fault(NamedTuple):
    """A call on a simulation."""

    method: Literal["advance", "outage", "crash_next"]
    argument: timedelta | str

    def __repr__(self) -> str:
        return f"{self.method}({self.argument!r})"


def faults(*, longest: timedelta = timedelta(hours=6), most: int = 8) -> st.SearchStrategy[list[Fault]]:
    """Up to `most` steps: crashes before and after `perform`, restarts, and outages and calm spells up to `longest`."""
    ceiling = max(int(longest.total_seconds()), 1)
    # Half are about as short as a lease or a grace period, where the edge cases are.
    spans = (st.integers(1, min(ceiling, 120)) | st.integers(1, ceiling)).map(lambda n: timedelta(seconds=n))
    steps = st.one_of(
        st.sampled_from([Fault("crash_next", "after"), Fault("crash_next", "before")]),
        st.builds(Fault, st.just("advance"), spans),
        st.builds(Fault, st.just("outage"), st.just(timedelta(0)) | spans),
    )
    return st.lists(steps, max_size=most)
