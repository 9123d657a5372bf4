"""Scratch directories for Ray, and the cleanup of those orphaned by a killed driver."""

import fcntl
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from sweeps.execution.ray_compat import PROCESS_TITLE_PREFIX

# Not TMPDIR: Ray creates Unix sockets here, whose path length is limited.
_PARENT_DIRECTORY = Path("/tmp")
_PREFIX = "slim"
_LOCK_NAME = ".slimsweep-driver"
"""The driver holds a lock on this file, which the kernel releases when the process exits for any reason."""


@contextmanager
def create_scratch_directory(parent: Path = _PARENT_DIRECTORY) -> Iterator[Path]:
    """Yield a new directory, after removing this user's orphaned scratch directories.

    Start a local Ray cluster with it as the working directory. That identifies the cluster's processes,
    which are killed when the directory is removed.
    """
    for directory in parent.glob(f"{_PREFIX}*"):
        if _is_orphaned(directory):
            _remove_scratch_directory(directory)
    directory = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    # The file is renamed only after it is locked, so that no other driver finds it unlocked.
    temporary_lock_path = directory / f"{_LOCK_NAME}.new"
    with temporary_lock_path.open("w") as lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            temporary_lock_path.rename(directory / _LOCK_NAME)
            yield directory
        finally:
            _remove_scratch_directory(directory)


def _is_orphaned(directory: Path) -> bool:
    try:
        status = directory.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid():
            return False
        with (directory / _LOCK_NAME).open() as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _remove_scratch_directory(directory: Path) -> None:
    for process_id in psutil.pids():
        with suppress(psutil.Error):
            process = psutil.Process(process_id)
            if _is_ray_process_in(process, directory):
                process.kill()
    shutil.rmtree(directory, ignore_errors=True)


def _is_ray_process_in(process: psutil.Process, directory: Path) -> bool:
    """Match Ray's agents and workers, which can outlive the driver. Its other processes exit with it."""
    return (
        process.name().startswith(PROCESS_TITLE_PREFIX)
        and process.uids().real == os.getuid()
        and Path(process.cwd()).is_relative_to(directory.resolve())
    )
