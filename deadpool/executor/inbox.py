"""The messages that other threads send to the dispatcher, which alone changes its own state."""

import threading
from dataclasses import dataclass
from datetime import datetime


@dataclass(frozen=True, slots=True)
class WakeUp:
    """Something was committed for the jobs of this topic."""

    topic: int


@dataclass(frozen=True, slots=True)
class RowsRecorded:
    """Outcomes of this job are in the database, so its limits may have room, and its rows may be due again."""

    job: str
    due_again_at: datetime | None = None
    ended_recovered_row: bool = False


@dataclass(frozen=True, slots=True)
class RoomFreed:
    """A runner could start more, or something that was waited for has ended."""


@dataclass(frozen=True, slots=True)
class PollRequested:
    """Something may have been committed for which no wake-up came."""


@dataclass(frozen=True, slots=True)
class DrainRequested:
    """Set this event once nothing is due or running."""

    drained: threading.Event


Message = WakeUp | RowsRecorded | RoomFreed | PollRequested | DrainRequested
ROOM_FREED = RoomFreed()


class Inbox:
    """Any thread may send. Equal messages are merged, so a thousand wake-ups cost the dispatcher what one does."""

    def __init__(self) -> None:
        self._messages: dict[Message, None] = {}
        self._lock = threading.Lock()
        self.wakeup = threading.Event()

    def send(self, message: Message, *, wake: bool = True) -> None:
        """Without `wake`, the message waits for the dispatcher's next step."""
        with self._lock:
            self._messages[message] = None
        if wake and not self.wakeup.is_set():
            self.wakeup.set()

    @property
    def has_messages(self) -> bool:
        return bool(self._messages)

    def pop_all(self) -> list[Message]:
        with self._lock:
            messages, self._messages = self._messages, {}
        return list(messages)
