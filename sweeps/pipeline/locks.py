"""Stage locks: which trial computes a cache entry, and which trials still need it."""

from collections import defaultdict
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Protocol

from sweeps.pipeline.cache import StageCacheEntry
from tracking.storage.path import StoragePath


class StageLockClient(Protocol):
    """The part of `StageLockManager` that a trial uses."""

    def acquire(self, key: str, trial_id: str) -> bool: ...


class StageLockManager:
    """A sweep has one instance, which is a Ray actor on the driver's node.

    Args:
        root: The sweep's directory.
        intermediate_stages: The names of the stages whose entries are deleted once no trial needs them.
    """

    def __init__(self, root: StoragePath, intermediate_stages: Collection[str] = ()) -> None:
        self._root = root
        self._intermediate_stages = intermediate_stages
        self._owner_by_key: dict[str, str] = {}
        self._keys_by_trial: defaultdict[str, set[str]] = defaultdict(set)
        # Deleting from S3 is slow, and would block every worker's `acquire`.
        self._cleanup_pool = ThreadPoolExecutor(4)
        self._cleanup_by_key: dict[str, Future[None]] = {}

    def acquire(self, key: str, trial_id: str) -> bool:
        """Return whether the trial holds the entry's lock. Either way, the entry is kept for the trial."""
        if key in self._cleanup_by_key:
            wait([self._cleanup_by_key.pop(key)])
        self._keys_by_trial[trial_id].add(key)
        return self._owner_by_key.setdefault(key, trial_id) == trial_id

    def release(self, trial_id: str, *, delete_unused: bool = False) -> None:
        """Release a trial's locks, so that another trial can continue its unfinished stage.

        Args:
            trial_id: A trial whose attempt has ended.
            delete_unused: Also delete its unfinished and intermediate entries that no other trial needs.
                Pass False if the trial will run again: pruning again may give a slightly different model,
                which would orphan its fine-tuning state.
        """
        keys = self._keys_by_trial[trial_id]
        for key in keys:
            if self._owner_by_key.get(key) == trial_id:
                del self._owner_by_key[key]
        if not delete_unused:
            return
        del self._keys_by_trial[trial_id]
        self._cleanup_by_key = {
            key: cleanup for key, cleanup in self._cleanup_by_key.items() if not cleanup.done()
        }
        for key in keys.difference(*self._keys_by_trial.values()):
            self._cleanup_by_key[key] = self._cleanup_pool.submit(self._delete_if_intermediate, key)

    def wait_for_cleanup(self) -> None:
        """Block until the deletions that `release` started have finished."""
        wait(self._cleanup_by_key.values())

    def _delete_if_intermediate(self, key: str) -> None:
        entry = StageCacheEntry(self._root, key)
        if entry.stage_name in self._intermediate_stages or not entry.read_manifest():
            entry.delete()
