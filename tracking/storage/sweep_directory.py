"""The layout of a sweep directory, and access to its records."""

import fcntl
import functools
import hashlib
import json
import logging
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from pydantic import ValidationError

from slimcore.errors import SlimError
from slimcore.offline import get_cache_directory
from tracking.records import BASELINE_TRIAL_ID, FORMAT_VERSION, SweepRecord, TrialRecord
from tracking.storage.lease import LeaseHeldError, acquire_lease, is_lease_held
from tracking.storage.path import StoragePath

logger = logging.getLogger(__name__)

_RECORD_NAME_PATTERN = re.compile(r"(base|base-\d+x\d+|t\d{3,}|ref-[0-9a-f]+)\.json")
_LOCK_TIMEOUT_S = 0.2
"""`is_locked` holds the lock briefly, which must not make a starting driver fail."""
_RESUME_HINT = "Resume the sweep with `slimsweep run` to rebuild it."


class SweepLockedError(SlimError):
    """Another process holds the sweep directory's lock."""


class SweepDirectory:
    """The files of one sweep, on a local disk or S3.

    Args:
        uri: A local path or an `s3://` URI.
        retry_timeout_s: How long to retry each operation after transient S3 errors.
    """

    def __init__(self, uri: str | Path, retry_timeout_s: float = 0) -> None:
        self.root = StoragePath.from_uri(uri, retry_timeout_s)
        self._sweep_file = self.root / "sweep.json"
        self._trials_directory = self.root / "trials"
        self.settings = self.root / "sweep.yaml"
        self.csv = self.root / "trials.csv"
        self.report = self.root / "report.html"
        self.driver_log = self.root / "driver.log"

    @property
    def local_directory(self) -> Path:
        """The directory for local-only files such as SQLite databases. For S3, it is in the user's cache."""
        if not self.root.is_remote:
            return Path(self.root.path)
        name = hashlib.sha256(self.root.path.encode()).hexdigest()[:16]
        return get_cache_directory("sweeps", name)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Hold the exclusive driver lock. It is released or expires when the process exits for any reason.

        Raises:
            SweepLockedError: Another process holds the lock.
        """
        with ExitStack() as stack:
            try:
                if self.root.is_remote:
                    stack.enter_context(acquire_lease(self.root / ".lock"))
                else:
                    stack.enter_context(FileLock(self.local_directory / ".lock").acquire(_LOCK_TIMEOUT_S))
            except (Timeout, LeaseHeldError):
                raise SweepLockedError(
                    f"A sweep is already running in {self.root.path}. Wait for it, or pass another --out."
                ) from None
            yield

    def is_locked(self) -> bool:
        """Return whether a process holds the driver lock. No file is created, so a read-only sweep works."""
        if self.root.is_remote:
            return is_lease_held(self.root / ".lock")
        try:
            with (self.local_directory / ".lock").open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except (FileNotFoundError, NotADirectoryError):
            return False
        return False

    def has_sweep(self) -> bool:
        return self._sweep_file.exists()

    def read_sweep(self) -> SweepRecord:
        """Read `sweep.json`.

        Raises:
            SlimError: The file is missing, is damaged or has a newer format version.
        """
        if not self.has_sweep():
            raise SlimError(f"{self.root.path} holds no sweep. Pass the --out directory of `slimsweep run`.")
        try:
            fields = json.loads(self._sweep_file.read())
            if fields["format"] > FORMAT_VERSION:
                raise SlimError(f"{self.root.path} was written by a newer slimsweep. Upgrade to open it.")
            return SweepRecord.model_validate(fields)
        except (ValueError, KeyError, TypeError) as error:
            raise SlimError(f"{self._sweep_file.path} is damaged. Restore it from a backup.") from error

    def write_sweep(self, sweep: SweepRecord) -> None:
        """Write `sweep.json`, and `sweep.yaml` too unless the user has edited it."""
        is_edited = self._is_settings_file_edited()
        self._sweep_file.write(sweep.model_dump_json(indent=1).encode())
        if not is_edited:
            self.settings.write(dump_settings(sweep.settings))

    def _is_settings_file_edited(self) -> bool:
        if not self.has_sweep() or not self.settings.exists():
            return False
        return self.settings.read() not in (
            b"",
            dump_settings(json.loads(self._sweep_file.read())["settings"]),
        )

    def read_trials(self) -> list[TrialRecord]:
        """Read all trial records: the baseline, its other shapes, then the trials in creation order.

        Any other JSON file, such as a copy named `t005 (1).json`, is ignored with a warning.

        Raises:
            SlimError: A record is damaged, or the baseline's is missing.
        """
        trials = []
        for file, trial in self._read_record_files().items():
            if trial and file == self._get_record_file(trial.id):
                trials.append(trial)
            elif _RECORD_NAME_PATTERN.fullmatch(file.name):
                raise SlimError(f"{file.path} is damaged. {_RESUME_HINT}")
            else:
                _warn_of_stray_file(file.path)
        if trials and not any(trial.id == BASELINE_TRIAL_ID for trial in trials) and self.has_sweep():
            raise SlimError(f"{self._get_record_file(BASELINE_TRIAL_ID).path} is missing. {_RESUME_HINT}")
        return sorted(trials, key=_get_sort_key)

    def repair_records(self, warn: Callable[[str], None]) -> None:
        """Repair the records so that `read_trials` succeeds. The caller must hold the lock.

        A damaged record is renamed to `NAME.damaged`, so that its trial runs again. A missing record is
        restored from a copy under another name, if there is one. `warn` receives a message for each repair.
        """
        records = self._read_record_files()
        valid_ids = set()
        for file, trial in records.items():
            if trial and file == self._get_record_file(trial.id):
                valid_ids.add(trial.id)
            elif _RECORD_NAME_PATTERN.fullmatch(file.name):
                (self._trials_directory / f"{file.name}.damaged").write(file.read())
                file.delete()
                warn(f"{file.path} was damaged, and is rebuilt. Its content is in {file.name}.damaged.")
        for file, trial in records.items():
            if trial and trial.id not in valid_ids and _RECORD_NAME_PATTERN.fullmatch(f"{trial.id}.json"):
                self.write_trial(trial)
                valid_ids.add(trial.id)
                warn(f"{self._get_record_file(trial.id).path} is restored from {file.name}.")
        if records and BASELINE_TRIAL_ID not in valid_ids:
            self.write_trial(TrialRecord(id=BASELINE_TRIAL_ID, status="running", started=time.time()))
            warn(f"{self._get_record_file(BASELINE_TRIAL_ID).path} was missing, and is rebuilt.")

    def _read_record_files(self) -> dict[StoragePath, TrialRecord | None]:
        files = [file for file in self._trials_directory.list_children() if file.name.endswith(".json")]
        with ThreadPoolExecutor(16 if self.root.is_remote else 1) as pool:
            return dict(zip(files, pool.map(_read_trial, files), strict=True))

    def _get_record_file(self, trial_id: str) -> StoragePath:
        return self._trials_directory / f"{trial_id}.json"

    def write_trial(self, trial: TrialRecord) -> None:
        """Write `trials/ID.json` atomically."""
        # Pydantic would write a diverged loss as null, which it cannot read back as a float.
        self._get_record_file(trial.id).write(json.dumps(trial.model_dump()).encode())


def dump_settings(settings: dict[str, Any]) -> bytes:
    """Serialize `SweepRecord.settings` as a sweep file."""
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).encode()


def _get_sort_key(trial: TrialRecord) -> tuple[bool, bool, int, str]:
    return trial.id != BASELINE_TRIAL_ID, not trial.is_resized, len(trial.id), trial.id


def _read_trial(file: StoragePath) -> TrialRecord | None:
    # An S3 read is truncated if the object grows between the size request and the content request.
    attempt_count = 2 if file.is_remote else 1
    for _ in range(attempt_count):
        with suppress(ValidationError):
            return TrialRecord.model_validate_json(file.read())
    return None


@functools.cache
def _warn_of_stray_file(path: str) -> None:
    logger.warning("Warning: %s is not a trial record of this sweep, and is ignored.", path)
