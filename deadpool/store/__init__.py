"""All of Deadpool's SQL. These are the only names that other layers import."""

from deadpool.store.admin.status import COUNT_CAP
from deadpool.store.admin.throughput import JobThroughput, interval_of
from deadpool.store.db.clock import Clock
from deadpool.store.db.engines import is_in_memory, read_url
from deadpool.store.db.errors import Busy, TableLocked, Unavailable
from deadpool.store.db.greenlets import await_only, greenlet_spawn, in_greenlet, off_loop
from deadpool.store.db.session_classes import Sessions
from deadpool.store.dialects.base import Backend
from deadpool.store.dialects.sqlite_adoption import rows_set_aside
from deadpool.store.poll import Backlog, Poller, TablePoll
from deadpool.store.queues.faults import Fault, fault_of, had_already_failed, ran_out_of_room
from deadpool.store.queues.intents import IntentQueue
from deadpool.store.queues.leases import Expired
from deadpool.store.queues.outcomes import RecordResult
from deadpool.store.queues.queue import Queue
from deadpool.store.queues.session import RunSession, WouldConnect
from deadpool.store.queues.table import QueueTable
from deadpool.store.queues.tenants import TENANTS_PER_PAGE
from deadpool.store.requests import CancelRequest
from deadpool.store.schema.tables import TABLE_NAMES
from deadpool.store.store import Address, Store
from deadpool.store.wakeups import WAKEUP_GAP

__all__ = [
    "COUNT_CAP",
    "TABLE_NAMES",
    "TENANTS_PER_PAGE",
    "WAKEUP_GAP",
    "Address",
    "Backend",
    "Backlog",
    "Busy",
    "CancelRequest",
    "Clock",
    "Expired",
    "Fault",
    "IntentQueue",
    "JobThroughput",
    "Poller",
    "Queue",
    "QueueTable",
    "RecordResult",
    "RunSession",
    "Sessions",
    "Store",
    "TableLocked",
    "TablePoll",
    "Unavailable",
    "WouldConnect",
    "await_only",
    "fault_of",
    "greenlet_spawn",
    "had_already_failed",
    "in_greenlet",
    "interval_of",
    "is_in_memory",
    "off_loop",
    "ran_out_of_room",
    "read_url",
    "rows_set_aside",
]
