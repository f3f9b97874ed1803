"""Locking the first rows of a query, passing over those that others have locked."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import Integer, bindparam

from deadpool.store.link import Link, Query, Record
from deadpool.store.queue import Queue

MOST_PAGES = 16
_MOST = bindparam("dp_most", type_=Integer)


def lock_first(
    link: Link, queue: Queue, query: Query, most: int, parameters: Mapping[str, Any] | None = None
) -> Sequence[Record]:
    """Up to `most` rows of `query`, whose first column is the queue's key."""
    parameters = {**(parameters or {}), "dp_most": most}
    if not link.dialect.locks_index_entries:
        return link.execute(_limited(queue, query), parameters).all()
    # A locking scan would also hold entries of rows that it only passed, and so deadlock with their completion.
    page, by_keys = _in_two_steps(queue, query)
    rows: dict[Any, Record] = {}
    passed = 0
    for _ in range(MOST_PAGES):
        wanted = most - len(rows)
        keys = link.execute(page, parameters | {"dp_most": wanted, "dp_passed": passed}).scalars().all()
        locked = {row[0]: row for row in link.execute(by_keys, parameters | {"dp_keys": keys})} if keys else {}
        rows |= {key: locked[key] for key in keys if key in locked}
        passed += len(keys)
        if len(keys) < wanted or len(rows) == most:
            break
    return list(rows.values())


def skipping_locked(queue: Queue, query: Query) -> Query:
    # key_share, or a row could not be locked while the application inserts a child of it.
    return query.with_for_update(skip_locked=True, key_share=True, of=queue.table)


@functools.lru_cache
def _limited(queue: Queue, query: Query) -> Query:
    return skipping_locked(queue, query.limit(_MOST))


@functools.lru_cache
def _in_two_steps(queue: Queue, query: Query) -> tuple[Query, Query]:
    page = query.with_only_columns(queue.key).limit(_MOST).offset(bindparam("dp_passed", type_=Integer))
    by_keys = query.where(queue.keys).order_by(None)
    if next(iter(queue.table.primary_key), None) is queue.key:
        by_keys = by_keys.with_hint(queue.table, "FORCE INDEX (PRIMARY)")
    return page, skipping_locked(queue, by_keys)
