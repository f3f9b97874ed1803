"""Sorting rows into the groups that one statement, or one call, can serve, and emptying a shared queue."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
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


def taken_from(waiting: deque[T]) -> Iterator[T]:
    """Take the items one by one until none is left, while other threads may be taking them too."""
    with suppress(IndexError):
        while True:
            yield waiting.popleft()
