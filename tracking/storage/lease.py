"""A lease on S3: a lock object that its owner rewrites periodically. It needs no synchronized clocks.

Every write to the object is a conditional PUT, so of any number of concurrent writers only one succeeds.
"""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tracking.storage.path import StorageError, StoragePath

if TYPE_CHECKING:
    from tracking.storage.conditional_object import ConditionalObject, ObjectVersion

HEARTBEAT_INTERVAL_S = 3.0
MAX_MISSED_HEARTBEATS = 7
"""Consecutive missed heartbeats after which the lease expires."""


class LeaseHeldError(Exception):
    """Another live process holds the lease."""


class LeaseLostError(StorageError):
    """The lease expired while this process was suspended or offline, or was deleted."""


@dataclass(frozen=True)
class _LeaseOwner:
    """The identity of a lease's owner. It is picklable, so that the owner's workers can verify it."""

    file: StoragePath
    token: bytes

    def verify(self) -> None:
        """Raise `LeaseLostError` unless the lease file still contains this owner's token."""
        try:
            content = self.file.read()
        except FileNotFoundError:
            # Another driver may have acquired and then released the lease.
            raise self.create_error() from None
        if not content.startswith(self.token):
            raise self.create_error()

    def create_error(self) -> LeaseLostError:
        return LeaseLostError(
            f"Another driver has taken over {_get_directory(self.file).path}, or its lock was deleted. "
            "This driver has stopped writing. Once no driver is running, run the same command to resume."
        )


class _Lease:
    """A held lease: renewed by a heartbeat, and before any write if the heartbeat is overdue."""

    def __init__(self, owner: _LeaseOwner, lock_object: "ConditionalObject") -> None:
        self.owner = owner
        self._object = lock_object
        self.is_lost = False
        self._lock = threading.RLock()
        self._renewed_at = _read_clocks()

    def renew(self) -> None:
        with self._lock:
            while not self.is_lost:
                start_time = _read_clocks()
                version = self._object.read()
                content = self.owner.token + uuid.uuid4().hex.encode()
                if not version.content.startswith(self.owner.token):
                    self.is_lost = True
                # A conflict need not be another owner: an earlier renewal may have arrived late.
                elif self._object.write_if_unchanged(version, content):
                    self._renewed_at = start_time
                    return
            raise self.owner.create_error()

    def require_valid(self) -> None:
        if self.is_lost or _is_overdue(self._renewed_at):
            self.renew()


class _LeaseFile(StoragePath):
    """The lease file. It is exempt from the write guard of the directory that contains it."""

    def check_write_guards(self) -> None:
        """Allow every write."""


_LEASES: dict[str, _Lease] = {}
"""The leases that this process holds, keyed by directory path."""


@contextmanager
def acquire_lease(file: StoragePath) -> Iterator[None]:
    """Hold the lease on the directory of `file`. If it is lost, every write to that directory fails.

    Raises:
        LeaseHeldError: Another live process holds the lease.
        LeaseLostError: The lease was lost inside the `with` block.
    """
    lease = _create_lease(_LeaseFile(file.path))
    directory = _get_directory(file)
    stop_event = threading.Event()

    def send_heartbeats() -> None:
        while not stop_event.wait(HEARTBEAT_INTERVAL_S):
            with suppress(StorageError):
                lease.renew()

    heartbeat_thread = threading.Thread(target=send_heartbeats, daemon=True)
    heartbeat_thread.start()
    _LEASES[directory.path] = lease
    try:
        with directory.guard_writes(lease.require_valid):
            yield
    except Exception as error:
        if not lease.is_lost or isinstance(error, LeaseLostError):
            raise
        raise lease.owner.create_error() from error
    finally:
        stop_event.set()
        heartbeat_thread.join()
        _LEASES.pop(directory.path, None)
        with suppress(StorageError):
            lease.renew()
            lease.owner.file.delete()
    if lease.is_lost:
        raise lease.owner.create_error()


def is_lease_held(file: StoragePath) -> bool:
    """Return whether a live process holds the lease. It waits until `file` changes or expires."""
    try:
        _wait_for_expiry(_open_lock_object(file))
    except LeaseHeldError:
        return True
    return False


def bind_to_lease(directory: StoragePath) -> StoragePath:
    """Return `directory` with a guard that lets other processes write only while this one holds its lease."""
    lease = _LEASES.get(directory.path)
    if lease:
        return replace(directory, write_guard=lease.owner.verify)
    return directory


def raise_if_lease_lost(directory: StoragePath) -> None:
    """Raise `LeaseLostError` if the lease on `directory` is known to be lost. No S3 request is sent."""
    lease = _LEASES.get(directory.path)
    if lease and lease.is_lost:
        raise lease.owner.create_error()


def _create_lease(file: StoragePath) -> _Lease:
    lock_object = _open_lock_object(file)
    expired_version = _wait_for_expiry(lock_object)
    lease = _Lease(_LeaseOwner(file, uuid.uuid4().hex.encode()), lock_object)
    if not lock_object.write_if_unchanged(expired_version, lease.owner.token):
        raise LeaseHeldError
    return lease


def _open_lock_object(file: StoragePath) -> "ConditionalObject":
    # Only a sweep on S3 pays for importing boto3.
    from tracking.storage.conditional_object import ConditionalObject

    return ConditionalObject(file)


def _wait_for_expiry(lock_object: "ConditionalObject") -> "ObjectVersion":
    """Return the version at which the lease is released or expired. Raise `LeaseHeldError` on a renewal."""
    version = initial_version = lock_object.read()
    deadline = time.monotonic() + MAX_MISSED_HEARTBEATS * HEARTBEAT_INTERVAL_S
    while version.content:
        if version != initial_version:
            raise LeaseHeldError
        if time.monotonic() >= deadline:
            break
        time.sleep(HEARTBEAT_INTERVAL_S / 6)
        version = lock_object.read()
    return version


def _get_directory(file: StoragePath) -> StoragePath:
    return StoragePath(file.path.rpartition("/")[0])


def _read_clocks() -> tuple[float, float]:
    """Read both clocks: the monotonic one stops during system suspend, and the wall clock can go back."""
    return time.monotonic(), time.time()


def _is_overdue(start: tuple[float, float]) -> bool:
    """Return whether half the lease duration has elapsed since `start`. The rest is a margin for writes."""
    elapsed = max(now - then for now, then in zip(_read_clocks(), start, strict=True))
    return elapsed > MAX_MISSED_HEARTBEATS * HEARTBEAT_INTERVAL_S / 2
