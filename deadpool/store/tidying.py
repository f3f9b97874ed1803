"""SQLite compares times as text, so a due time that plain SQL has spelt another way is rewritten in ours."""

import math

from sqlalchemy import Integer, String, and_, bindparam, cast, func, literal_column, or_, select

from deadpool.model.columns import SQLITE_FORMAT, DatabaseNow
from deadpool.model.intent import FAILED, PENDING
from deadpool.store.database import Database
from deadpool.store.link import Link
from deadpool.store.queue import Queue, in_state

_ROWID = literal_column("rowid", Integer)
_BEFORE_ALL = -(2**63)
_OUR_FORM = "????-??-?? ??:??:??." + "[0-9]" * 6
REVIEWED_A_SECOND = 2000


class Tidier:
    """Looks at the rows of one table as they arrive, and now and then at all that are pending."""

    def __init__(self, database: Database, queue: Queue) -> None:
        self._database, self._queue = database, queue
        text = cast(queue.c.job_due_at, String)
        # It may have our form and still be no time, as on 30 February. The years 0 and 1 are clamped when read.
        seconds = func.substr(text, 1, 19)
        impossible = and_(func.datetime(seconds, "+0 days").is_distinct_from(seconds), text >= "0002")
        odd = or_(text.op("NOT GLOB", is_comparison=True)(_OUR_FORM), impossible)
        self._new_and_odd = (bindparam("dp_seen") < _ROWID, odd)
        last = select(func.max(_ROWID)).select_from(queue.table).scalar_subquery()
        self._look = select(last, select(queue.key).where(*self._new_and_odd).exists())
        self._review = select(func.count(), func.max(odd)).where(in_state(queue.c, PENDING))
        self._seen, self._review_at = _BEFORE_ALL, -math.inf

    def start_over(self) -> None:
        self._seen = _BEFORE_ALL

    def tidy(self) -> None:
        # An UPDATE, or an INSERT with an id below the highest, does not show as a new rowid.
        if (now := self._database.clock.monotonic()) >= self._review_at:
            pending, any_odd = self._database.read(lambda link: link.execute(self._review).one())
            self._review_at = now + pending // REVIEWED_A_SECOND
            if any_odd:
                self.start_over()
        last, any_odd = self._database.read(lambda link: link.execute(self._look, {"dp_seen": self._seen}).one())
        if any_odd:
            self._database.write(self._rewrite)
        self._seen = _BEFORE_ALL if last is None else last

    def _rewrite(self, link: Link) -> None:
        due_at, rows = self._queue.c.job_due_at, self._queue.change().where(*self._new_and_odd)
        ours = func.strftime(SQLITE_FORMAT, func.upper(func.trim(due_at)), "+0 days")
        # A bare number could be seconds, milliseconds or days.
        day = func.substr(func.trim(due_at), 1, 10)
        no_such_day = and_(day.op("GLOB", is_comparison=True)("????-??-??"), func.date(day, "+0 days") != day)
        unreadable = or_(ours.is_(None), func.typeof(due_at) != "text", no_such_day)
        why = "job_due_at is " + func.quote(due_at, type_=String) + "; write a time such as '2030-01-31 07:00:00Z'"
        failing = rows.where(unreadable, in_state(self._queue.c, PENDING)).values(job_state=FAILED, job_error=why)
        link.execute(failing.values(job_due_at=DatabaseNow(), job_finished_at=DatabaseNow()), {"dp_seen": self._seen})
        readable = self._queue.update().where(*self._new_and_odd, ~unreadable)
        link.execute(readable.values(job_due_at=ours), {"dp_seen": self._seen})
