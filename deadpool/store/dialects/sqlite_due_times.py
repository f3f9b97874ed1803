"""SQLite compares times as text, so a due time that plain SQL has spelt another way is rewritten in ours."""

import math
from typing import Any

from sqlalchemy import (
    Column,
    Connection,
    Integer,
    String,
    Table,
    Update,
    and_,
    bindparam,
    cast,
    func,
    literal_column,
    or_,
    select,
)

from deadpool.model.column_types import SQLITE_FORMAT
from deadpool.model.intent import PENDING
from deadpool.store.dialects.base import FailRow

_ROWID = literal_column("rowid", Integer)
_BEFORE_ALL = -(2**63)
_OUR_FORM = "????-??-?? ??:??:??." + "[0-9]" * 6
REVIEWED_A_SECOND = 2000


class TextDueTimes:
    """Looks at the due times of one table's rows as they arrive, and now and then at all that are pending."""

    def __init__(self, table: Table, id: Column[Any], update: Update) -> None:
        self._id, self._update, self._due_at = id, update, table.c.job_due_at
        self._pending = table.c.job_state == literal_column(f"'{PENDING}'")
        text = cast(self._due_at, String)
        # It may have our form and still be no time, as on 30 February. The years 0 and 1 are clamped when read.
        seconds = func.substr(text, 1, 19)
        impossible = and_(func.datetime(seconds, "+0 days").is_distinct_from(seconds), text >= "0002")
        misspelt = or_(text.op("NOT GLOB", is_comparison=True)(_OUR_FORM), impossible)
        self._new_and_misspelt = (bindparam("dp_seen") < _ROWID, misspelt)
        last = select(func.max(_ROWID)).select_from(table).scalar_subquery()
        self._look_at_new = select(last, select(id).where(*self._new_and_misspelt).exists())
        self._review_pending = select(func.count(), func.max(misspelt)).where(self._pending)
        self._seen = self._unrepaired_after = _BEFORE_ALL
        self._review_at = -math.inf

    def start_over(self) -> None:
        self._seen = _BEFORE_ALL

    def is_needed(self, connection: Connection, now: float) -> bool:
        # An UPDATE, or an INSERT with an id below the highest, does not show as a new rowid.
        if now >= self._review_at:
            pending, any_misspelt = connection.execute(self._review_pending).one()
            self._review_at = now + pending // REVIEWED_A_SECOND
            if any_misspelt:
                self.start_over()
        last, any_misspelt = connection.execute(self._look_at_new, {"dp_seen": self._seen}).one()
        self._unrepaired_after, self._seen = self._seen, _BEFORE_ALL if last is None else last
        return bool(any_misspelt)

    def repair(self, connection: Connection, fail: FailRow) -> None:
        due_at, seen = self._due_at, {"dp_seen": self._unrepaired_after}
        ours = func.strftime(SQLITE_FORMAT, func.upper(func.trim(due_at)), "+0 days")
        day = func.substr(func.trim(due_at), 1, 10)
        no_such_day = and_(day.op("GLOB", is_comparison=True)("????-??-??"), func.date(day, "+0 days") != day)
        # A bare number could be seconds, milliseconds or days.
        unreadable = or_(ours.is_(None), func.typeof(due_at) != "text", no_such_day)
        to_fail = select(self._id, func.quote(due_at)).where(*self._new_and_misspelt, unreadable, self._pending)
        for id, quoted in connection.execute(to_fail, seen).all():
            fail(connection, id, f"job_due_at is {quoted}; write a time such as '2030-01-31 07:00:00Z'")
        connection.execute(self._update.where(*self._new_and_misspelt, ~unreadable).values(job_due_at=ours), seen)
