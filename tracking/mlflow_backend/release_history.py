"""Logs a registered model's metrics to one run, with the version as the step, so that MLflow charts them."""

from mlflow.entities import Metric

from slimcore.errors import SlimError
from tracking.mlflow_backend.client import MlflowExperimentClient
from tracking.registered_version import RegisteredVersion

_HISTORY_TAG = "slimsweep.releases"
_MAX_NAME_LENGTH = 240
"""An experiment's name has at most 256 characters."""


def get_history_experiment_name(model_name: str) -> str:
    return f"{model_name[:_MAX_NAME_LENGTH]} releases"


def update_release_history(store: MlflowExperimentClient, model_name: str) -> None:
    """Log every version of `model_name` that the history lacks, including those of slimsweep 0.1.0.

    Args:
        store: An open client.
        model_name: The registered model's name, which `validate_model_name` accepts.

    Raises:
        SlimError: The history's experiment was deleted.
    """
    client, experiment_name = store.client, get_history_experiment_name(model_name)
    experiment = client.get_experiment_by_name(experiment_name)
    if experiment and experiment.lifecycle_stage == "deleted":
        raise SlimError(f"The MLflow experiment {experiment_name!r} was deleted. Restore it.")
    experiment_id = store.get_or_create_experiment(experiment_name)
    existing_runs = client.search_runs([experiment_id], f"tags.`{_HISTORY_TAG}` = '{model_name}'")
    if existing_runs:
        run = existing_runs[0]
    else:
        run = client.create_run(experiment_id, tags={_HISTORY_TAG: model_name}, run_name=model_name)
    logged_versions = {point.step for point in client.get_metric_history(run.info.run_id, "map50_95")}
    metrics = []
    for model_version in client.search_model_versions(f"name = '{model_name}'"):
        parsed = RegisteredVersion.from_tags(model_version.version, model_version.tags)
        if parsed.version not in logged_versions:
            metrics += [
                Metric(name, value, model_version.creation_timestamp, parsed.version)
                for name, value in parsed.metrics.items()
            ]
    client.log_batch(run.info.run_id, metrics, synchronous=True)
    client.set_terminated(run.info.run_id)
