"""Selects the MLflow store of a sweep or a release. Importing this module does not import MLflow."""

import os
from pathlib import Path

from slimcore.errors import SlimError
from slimcore.results import Result
from tracking.mlflow_backend.uri import (
    URI_VARIABLE,
    check_uri,
    get_stored_uri,
    redact_uri,
    resolve_uri,
    to_sqlite_uri,
)
from tracking.records import SweepRecord

DATABASE_NAME = "mlflow.db"
SHARED_STORE_SUFFIX = ".registry"
_MAX_STORE_NAME_LENGTH = 60
"""A file name has at most 255 bytes, and a character up to 4."""


class TrackingLocation(Result):
    """Where a sweep is logged. It contains no credentials."""

    uri: str
    is_from_environment: bool
    """Whether `uri` is the value of `MLFLOW_TRACKING_URI`, now or in an earlier run of the sweep."""
    experiment: str
    registered_model: str | None

    @classmethod
    def create(
        cls,
        sweep_directory: Path,
        uri: str | None,
        *,
        is_from_environment: bool,
        experiment: str,
        registered_model: str | None,
    ) -> "TrackingLocation":
        """Redact `uri`. If it is None, use the default database of the sweep in `sweep_directory`."""
        database = get_store_directory(sweep_directory, registered_model) / DATABASE_NAME
        return cls(
            uri=redact_uri(uri) if uri else to_sqlite_uri(database),
            is_from_environment=is_from_environment,
            experiment=experiment,
            registered_model=registered_model,
        )

    def __str__(self) -> str:
        text = f"{self.uri} (from {URI_VARIABLE})" if self.is_from_environment else self.uri
        text += f", experiment {self.experiment}"
        if self.registered_model:
            text += f", registered model {self.registered_model}"
        return text


def get_store_directory(sweep_directory: Path, registered_model: str | None) -> Path:
    """Return the directory of the default database and its artifacts.

    Sibling sweeps with the same `registered_model` share one, so that they share its versions and aliases.
    """
    if registered_model is None:
        return sweep_directory
    return get_shared_store_directory(sweep_directory.parent, registered_model)


def get_shared_store_directory(parent: Path, registered_model: str) -> Path:
    """Return the store in `parent` that all releases of `registered_model` share."""
    return parent / f"{registered_model[:_MAX_STORE_NAME_LENGTH]}{SHARED_STORE_SUFFIX}"


def read_environment_uri(sweep: SweepRecord | None = None) -> str | None:
    """Return `MLFLOW_TRACKING_URI` or, if it is unset, the value that `sweep` recorded from it.

    Raises:
        SlimError: The variable is not the URI of a server or a SQLite file.
    """
    value = os.environ.get(URI_VARIABLE, "").strip()
    if not value:
        return sweep.tracking_uri if sweep and sweep.is_tracking_uri_from_environment else None
    uri = resolve_uri(value)
    try:
        check_uri(uri, URI_VARIABLE)
    except SlimError as error:
        raise SlimError(f"{error} Correct or unset that variable.") from None
    return uri


def get_release_uri(sweep: SweepRecord, explicit_uri: str | None) -> str | None:
    """Return `explicit_uri`, the sweep's `tracking.uri` or `MLFLOW_TRACKING_URI`, whichever is set first.

    None selects the sweep's default database.
    """
    if explicit_uri:
        return resolve_uri(explicit_uri)
    if sweep.tracking_uri and not sweep.is_tracking_uri_from_environment:
        return get_stored_uri(sweep)
    return read_environment_uri(sweep)
