"""Running one coroutine on an event loop of ours, which the tasks that it starts cannot end."""

import asyncio
import threading
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


def run_to_end(loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, T]) -> T:
    """Run the coroutine in a copy of the caller's context, and return its result.

    asyncio lets a SystemExit in any task stop the loop. The task keeps it as its exception, so running the loop again
    passes it to the code that awaits that task, like any other error.
    """
    on_main_thread = threading.current_thread() is threading.main_thread()  # Where an interrupt may be a real Ctrl-C.
    task, ended = loop.create_task(coroutine), threading.Event()
    task.add_done_callback(lambda _: ended.set())
    task.add_done_callback(lambda _: loop.stop())
    while not ended.is_set():
        with suppress(SystemExit, *([] if on_main_thread else [KeyboardInterrupt])):
            loop.run_forever()
    return task.result()
