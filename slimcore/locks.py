"""Machine-wide file locks, which are released when their process exits."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO


@contextmanager
def acquire_file_lock(name: str, mode: int = fcntl.LOCK_EX) -> Iterator[IO[str]]:
    """Block until the current user's lock `name` is acquired. `mode` is `LOCK_EX` or `LOCK_SH`."""
    # Not TMPDIR, which can differ between a driver and the workers of a cluster on the same machine.
    with Path(f"/tmp/slimsweep-{os.getuid()}.{name}").open("a") as file:
        fcntl.flock(file, mode)
        try:
            yield file
        finally:
            # Closing would not release it: a data loader process forked meanwhile shares the descriptor.
            fcntl.flock(file, fcntl.LOCK_UN)
