"""Preconditions on the directory that a sweep is written to."""

import os
import re
from pathlib import Path, PurePosixPath

from slimcore.data.dataset import Dataset
from slimcore.data.write_protection import require_outside_dataset
from slimcore.errors import SlimError
from slimcore.files import SWEEP_STORAGE_NAMES, require_outside_sweep_storage, require_writable
from sweeps.config.schema import SweepSettings
from tracking.mlflow_backend.location import DATABASE_NAME, get_store_directory
from tracking.mlflow_backend.uri import get_sqlite_path
from tracking.storage.sweep_directory import SweepDirectory

_RESERVED_NAMES = ("sweep.yaml", "trials.csv", "report.html", "mlflow.db", "driver.log", *SWEEP_STORAGE_NAMES)


def require_local_path(output_directory: str | Path) -> None:
    """Raise a `SlimError` if `output_directory` is a URI, whose `://` a `Path` shortens to `:/`."""
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", str(output_directory)):
        raise SlimError("--out must be a local directory. Pass a path instead of a URI.")


def check_sweep_directory(directory: SweepDirectory, settings: SweepSettings, dataset: Dataset) -> None:
    """Check that a sweep in `directory` would not replace an input or a foreign file, or modify `dataset`.

    Call it before anything is created in `directory`, including its lock file.

    Raises:
        SlimError: `directory` or the MLflow database is not a valid output location.
    """
    model_paths = [Path(path) for path in (settings.model, *settings.references) if "://" not in path]
    for model_path in model_paths:
        if model_path.resolve().is_relative_to((directory.local_directory / "stages").resolve()):
            raise SlimError(
                f"The input {model_path} is in this sweep's stage store, whose files the sweep may delete. "
                f"Copy it out of {directory.local_directory / 'stages'}, and pass the copy."
            )
    is_resumed = directory.has_sweep()
    database = get_sqlite_path(settings.tracking.uri or "")
    if settings.tracking.registered_model and not settings.tracking.uri:
        database = (
            get_store_directory(directory.local_directory, settings.tracking.registered_model) / DATABASE_NAME
        )
    # `tracking` may change on resume. An existing database stays usable wherever it is.
    if database and not (is_resumed and database.exists()):
        require_outside_dataset(database.parent, dataset.source, dataset.task, model_paths)
    if is_resumed:
        return
    check_new_sweep_directory(directory)
    if directory.root.is_remote:
        _require_outside_remote_dataset(directory.root.path, settings.data, dataset)
        return
    if directory.local_directory == dataset.root:
        raise SlimError(
            f"--out {directory.local_directory} is the dataset's directory. Choose another --out."
        )
    require_outside_dataset(directory.local_directory, dataset.source, dataset.task, model_paths)


def _require_outside_remote_dataset(output_url: str, dataset_url: str, dataset: Dataset) -> None:
    """Check an S3 output URL against the dataset's local copy, which has the same layout as on S3."""
    local_root, remote_root = dataset.source, PurePosixPath(dataset_url)
    if local_root.is_file():
        local_root = local_root.parent
        if remote_root.name == dataset.source.name:
            remote_root = remote_root.parent
    if not PurePosixPath(output_url).is_relative_to(remote_root):
        return
    local_directory = local_root / PurePosixPath(output_url).relative_to(remote_root)
    error = SlimError(f"--out {output_url} is part of the dataset {dataset_url}. Choose another --out.")
    if local_directory == dataset.root:
        raise error
    try:
        # A bucket commonly contains both the dataset and the sweeps, so it counts as a project directory.
        require_outside_dataset(local_directory, dataset.source, dataset.task, [dataset.root])
    except SlimError:
        raise error from None


def check_new_sweep_directory(directory: SweepDirectory) -> None:
    """Check that `directory`, which contains no sweep, is writable and has no entry with a reserved name.

    Raises:
        SlimError: A new sweep cannot be written to `directory`.
    """
    require_outside_sweep_storage(directory.local_directory)
    require_writable(directory.local_directory)
    for name in _RESERVED_NAMES:
        entry = directory.root / name
        if entry.exists() or os.path.lexists(entry.path):
            raise SlimError(
                f"{directory.root.path} contains no sweep but has a {name}, which a sweep would overwrite. "
                "Choose another --out."
            )
