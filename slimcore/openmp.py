"""Keeps torch's OpenMP threads from wasting cores that they share with another process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

SPIN_COUNT = 1000
"""The iterations for which a thread polls before it sleeps. libgomp's default is 300,000."""


@contextmanager
def limit_openmp_spinning() -> Iterator[None]:
    """Apply `SPIN_COUNT` to an OpenMP runtime that is loaded in the block, unless the user configured it.

    After each operation, a thread polls until the others finish. If one of them was preempted, that polling
    occupies a core for milliseconds. libgomp reads its variables only when it is loaded. They are then
    restored, so that the runtimes of latency benchmarks do not inherit them.
    """
    if "GOMP_SPINCOUNT" in os.environ or "OMP_WAIT_POLICY" in os.environ:
        yield
        return
    os.environ["GOMP_SPINCOUNT"] = str(SPIN_COUNT)
    try:
        yield
    finally:
        os.environ.pop("GOMP_SPINCOUNT", None)
