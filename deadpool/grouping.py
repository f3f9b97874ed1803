"""Sorting rows into the groups that one statement, or one call, can serve."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")
K = TypeVar("K")


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """Unlike itertools.groupby, it needs no order, and keeps the one that there is."""
    groups: dict[K, list[T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def in_slices(items: Sequence[T], size: int) -> list[list[T]]:
    """The items in order, `size` at a time."""
    return [list(items[start : start + size]) for start in range(0, len(items), size)]
