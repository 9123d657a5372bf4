"""Resolves and checks the MLflow store that a run logs to."""

from contextlib import suppress
from pathlib import Path

from slimcore.errors import SlimError
from sweeps.config.loader import attach_setting_key
from sweeps.config.schema import SweepSettings
from tracking.mlflow_backend.location import TrackingLocation, get_store_directory, read_environment_uri
from tracking.mlflow_backend.uri import URI_VARIABLE, DamagedDatabaseError, check_tracking, get_stored_uri
from tracking.records import SweepRecord
from tracking.storage.path import StoragePath
from tracking.storage.sweep_directory import SweepDirectory


def resolve_tracking(
    settings: SweepSettings, file: str | Path | None, directory: SweepDirectory
) -> SweepSettings:
    """Default `tracking.uri` to `MLFLOW_TRACKING_URI`, and check the store without writing to it.

    Args:
        settings: The sweep's settings.
        file: The sweep file that `settings` were read from, if any.
        directory: The sweep's directory, which may contain an earlier run.

    Raises:
        SlimError: The store is invalid, unreachable or read-only, or the experiment was deleted.
    """
    previous = directory.read_sweep() if directory.has_sweep() else None
    experiment = describe_tracking(settings, directory, previous).experiment
    store_directory = get_store_directory(directory.local_directory, settings.tracking.registered_model)
    if uri := settings.tracking.uri:
        is_stored_file = file is not None and StoragePath.from_uri(file) == directory.settings
        if previous and is_stored_file and uri == previous.tracking_uri:
            # That file has the recorded URI, not the one that the user typed.
            uri = get_stored_uri(previous) or uri
        with attach_setting_key("tracking", "uri"):
            check_tracking(uri, experiment, store_directory)
        return settings.model_copy(update={"tracking": settings.tracking.model_copy(update={"uri": uri})})
    if uri := read_environment_uri(previous):
        try:
            check_tracking(uri, experiment, store_directory)
        except SlimError as error:
            raise SlimError(
                f"{error} The URI was read from {URI_VARIABLE}, which the setting tracking.uri overrides."
            ) from None
        return settings.model_copy(update={"tracking": settings.tracking.with_environment_uri(uri)})
    # Training does not depend on the default database, so damage to it is only a warning later on.
    with suppress(DamagedDatabaseError):
        check_tracking(None, experiment, store_directory)
    return settings


def describe_tracking(
    settings: SweepSettings, directory: SweepDirectory, previous: SweepRecord | None
) -> TrackingLocation:
    """Return where a run with `settings` logs. `previous` is the sweep that `directory` contains, if any."""
    tracking = settings.tracking
    return TrackingLocation.create(
        directory.local_directory,
        tracking.uri,
        is_from_environment=tracking.is_uri_from_environment,
        experiment=tracking.experiment or (previous.experiment if previous else directory.root.name),
        registered_model=tracking.registered_model,
    )
