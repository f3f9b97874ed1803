"""A simulated year of a daily job."""

from datetime import timedelta
from statistics import median
from timeit import repeat

from deadpool.testing import Simulation
from tests.benchmarks.footprint import Nightly
from tests.support.waiting import START


def year():
    with Simulation([Nightly().using(keep=None)], start=START) as sim:
        sim.advance(timedelta(days=365))
        assert len(sim.pool.occurrences(state="done", limit=1000)) == 365


def main():
    print(f"a year of a daily job: {median(repeat(year, number=1, repeat=5)):.2f} s")
