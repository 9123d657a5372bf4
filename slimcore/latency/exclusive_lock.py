"""Pauses training on a machine's CPU or GPUs while a benchmark runs there.

This is a readers-writer lock: trials hold it shared for one batch at a time, and a benchmark holds it
exclusively. Both first acquire a gate lock, which a waiting benchmark keeps, so trials cannot starve it.
"""

from __future__ import annotations

import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import IO

from slimcore.locks import acquire_file_lock

_shared_lock: ContextVar[tuple[str, IO[str]] | None] = ContextVar("shared_lock", default=None)


@contextmanager
def acquire_training_lock(device: str = "cpu") -> Iterator[None]:
    """Hold the lock of `device`, which is `cpu` or `gpu`, in shared mode."""
    with ExitStack() as stack:
        with acquire_file_lock(f"{device}-gate"):
            lock = stack.enter_context(acquire_file_lock(device, fcntl.LOCK_SH))
        stack.callback(_shared_lock.reset, _shared_lock.set((device, lock)))
        yield


def yield_to_benchmark() -> None:
    """Release and reacquire the shared lock, so that a waiting benchmark runs first.

    Call it between batches of any long computation: while a benchmark waits, all other trials are blocked.
    """
    with suspend_training_lock():
        pass


@contextmanager
def suspend_training_lock() -> Iterator[None]:
    """Release the shared lock, if it is held, for the duration of the block.

    A holder must do so while it waits for a process that takes the lock itself. Otherwise it would deadlock
    with a benchmark that holds the gate.
    """
    shared_lock = _shared_lock.get()
    if shared_lock is None:
        yield
        return
    device, lock = shared_lock
    fcntl.flock(lock, fcntl.LOCK_UN)
    try:
        yield
    finally:
        with acquire_file_lock(f"{device}-gate"):
            fcntl.flock(lock, fcntl.LOCK_SH)


@contextmanager
def acquire_benchmark_lock(device: str = "cpu") -> Iterator[None]:
    """Hold the lock of `device`, which is `cpu` or `gpu`, exclusively."""
    with acquire_file_lock(f"{device}-gate"), acquire_file_lock(device):
        yield
