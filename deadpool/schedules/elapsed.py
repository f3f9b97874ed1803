"""Schedules in elapsed time, which no clock change affects."""

from collections.abc import Iterator
from copy import copy
from datetime import datetime, timedelta

from deadpool.schedules.base import Builtin, Schedule
from deadpool.schedules.instants import EPOCH, positive, utc
from deadpool.schedules.text import duration_text, instant_text


class Once(Builtin):
    """The single instant `at`, an aware datetime."""

    __slots__ = ("_at",)

    def __init__(self, at: datetime) -> None:
        self._at = utc(at, "Once's instant")

    def _between(self, start: datetime, end: datetime) -> Iterator[datetime]:
        if start < self._at <= end:
            yield self._at

    def _compared_values(self) -> tuple[object, ...]:
        return (self._at,)

    def __repr__(self) -> str:
        return f"Once({self._at!r})"

    def __str__(self) -> str:
        return f"once at {instant_text(self._at)}"


class Every(Builtin):
    """Instants `interval` apart, on a grid that passes through `anchor` (by default the Unix epoch).

    The grid never drifts, and it extends to both sides of the anchor.
    """

    __slots__ = ("_anchor", "_interval")

    def __init__(self, interval: timedelta, anchor: datetime | None = None) -> None:
        self._interval = positive(interval, "Every's interval")
        self._anchor = None if anchor is None else utc(anchor, "Every's anchor")

    def _steps_to(self, instant: datetime) -> int:
        """The number of intervals from the anchor to `instant`, rounded down."""
        return (instant - (self._anchor or EPOCH)) // self._interval

    def _between(self, start: datetime, end: datetime) -> Iterator[datetime]:
        instant = (self._anchor or EPOCH) + (self._steps_to(start) + 1) * self._interval
        while instant <= end:
            yield instant
            instant += self._interval

    def _count_between(self, start: datetime, end: datetime) -> int:
        return max(self._steps_to(end) - self._steps_to(start), 0)

    def _anchored(self, at: datetime) -> Schedule:
        anchored_copy = copy(self)
        anchored_copy._anchor = self._anchor or at
        return anchored_copy

    def _compared_values(self) -> tuple[object, ...]:
        return self._interval, self._anchor

    def __repr__(self) -> str:
        return f"Every({self._interval!r}" + (f", anchor={self._anchor!r})" if self._anchor else ")")

    def __str__(self) -> str:
        length = duration_text(self._interval)
        words = f"every {length.removeprefix('1 ') if length.count(' ') == 1 else length}"
        return f"{words}, counted from {instant_text(self._anchor)}" if self._anchor else words
