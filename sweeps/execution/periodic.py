"""Runs a task repeatedly in a background thread, so that training never waits for it."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tracking.storage.lease import LeaseLostError

logger = logging.getLogger(__name__)


@contextmanager
def run_periodically(
    task: Callable[[], object],
    interval_s: float,
    *,
    initial_delay_s: float = 0,
    pause_factor: float = 0,
    wakeup: threading.Event | None = None,
) -> Iterator[None]:
    """Call `task` repeatedly until the block ends. An error is logged once, and the task is retried.

    Args:
        task: The function to call.
        interval_s: The pause between calls.
        initial_delay_s: The pause before the first call.
        pause_factor: The pause is at least this multiple of the CPU time that the last call took.
        wakeup: Setting this event ends the current pause.
    """
    stop = threading.Event()
    pause_end = wakeup or threading.Event()

    def run_loop() -> None:
        logged_message = None
        stop.wait(initial_delay_s)
        while not stop.is_set():
            start_cpu_time = time.thread_time()
            try:
                task()
                logged_message = None
            except LeaseLostError:
                return  # The sweep is ending, and reports this error itself.
            except Exception as error:
                if str(error) != logged_message and not stop.is_set():
                    logger.warning("%s Training continues, and this will be retried.", error, exc_info=True)
                logged_message = str(error)
            pause_end.wait(max(interval_s, pause_factor * (time.thread_time() - start_cpu_time)))
            pause_end.clear()

    thread = threading.Thread(target=run_loop, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        pause_end.set()
        thread.join()
