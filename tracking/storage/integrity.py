"""Verifies files in a sweep's stage cache against their manifests."""

import json
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from slimcore.errors import SlimError
from slimcore.files import compute_sha256, is_intact_archive
from tracking.records import TrialRecord
from tracking.storage.path import StoragePath


class DamagedFileError(SlimError):
    """A stored file is missing, or its content differs from what was written."""

    def __init__(self, path: str, problem: str) -> None:
        super().__init__(path, problem)
        self.path = path
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.path} {self.problem}. Resume the sweep with `slimsweep run` to rebuild it."


@contextmanager
def open_stored_file(root: StoragePath, file: str) -> Iterator[Path]:
    """Verify a stored file and yield a local path to it.

    Manifests written by slimsweep 0.1.0 have no SHA-256. Their checkpoints are verified by the CRC-32 of
    each archive member, and their ONNX files, whose weights affect no score, by ONNX's checker.

    Args:
        root: The sweep's directory.
        file: A path relative to `root`, such as `TrialRecord.weights` or `TrialRecord.onnx`.

    Raises:
        DamagedFileError: The file or its manifest is missing or damaged.
    """
    location = root / file
    with location.open_local_copy() as path:
        if not path.is_file():
            raise DamagedFileError(location.path, "is missing")
        expected_sha256 = read_manifest_fields(root, file).get("sha256")
        if expected_sha256:
            is_valid = compute_sha256(path) == expected_sha256
        elif path.suffix == ".onnx":
            is_valid = _is_valid_onnx(path)
        else:
            is_valid = is_intact_archive(path)
        if not is_valid:
            raise DamagedFileError(location.path, "is damaged: its content differs from what was written")
        yield path


def verify_stored_file(root: StoragePath, file: str) -> None:
    """Raise `DamagedFileError` unless `file`, relative to `root`, matches its manifest."""
    with open_stored_file(root, file):
        pass


def find_damaged_weights(root: StoragePath, trials: Iterable[TrialRecord]) -> dict[str, DamagedFileError]:
    """Verify the final checkpoint of each trial that has one, and return the errors by trial id."""

    def find_error(file: str) -> DamagedFileError | None:
        try:
            verify_stored_file(root, file)
        except DamagedFileError as error:
            return error
        return None

    file_by_trial = {trial.id: trial.weights for trial in trials if trial.weights}
    files = set(file_by_trial.values())
    with ThreadPoolExecutor() as pool:
        error_by_file = dict(zip(files, pool.map(find_error, files), strict=True))
    return {trial_id: error for trial_id, file in file_by_trial.items() if (error := error_by_file[file])}


def read_manifest_fields(root: StoragePath, file: str) -> dict[str, Any]:
    """Read the manifest of the stage that wrote `file`, which is `stages/KEY/ATTEMPT/NAME`.

    Raises:
        DamagedFileError: The manifest is missing, is damaged or describes another file.
    """
    location = root / str(PurePosixPath(file).parent.parent / "manifest.json")
    try:
        fields = json.loads(location.read())
    except FileNotFoundError:
        raise DamagedFileError(location.path, "is missing") from None
    except ValueError as error:
        raise DamagedFileError(location.path, "is damaged") from error
    if not isinstance(fields, dict) or fields.get("file") != file:
        raise DamagedFileError(location.path, f"does not describe {file}")
    return fields


def _is_valid_onnx(path: Path) -> bool:
    import onnx  # Only format-1 exports need it, and it is slow to import.

    try:
        onnx.checker.check_model(path)
    except (onnx.checker.ValidationError, UnicodeDecodeError):
        return False
    return True
