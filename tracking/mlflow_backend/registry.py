"""Registers a released model in the MLflow model registry, linked to its trial's run."""

import hashlib
import tempfile
import uuid
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

import mlflow.onnx
import numpy as np
import onnx
from mlflow import MlflowClient
from mlflow.entities.model_registry import RegisteredModel
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.types import Schema, TensorSpec

from slimcore.errors import SlimError
from slimcore.export.formats import ONNX_FORMAT
from tracking.mlflow_backend.client import MlflowExperimentClient
from tracking.mlflow_backend.names import derive_model_name
from tracking.mlflow_backend.release_history import update_release_history
from tracking.mlflow_backend.runs import get_numeric_fields
from tracking.mlflow_backend.sync import MlflowSynchronizer
from tracking.mlflow_backend.uri import redact_uri
from tracking.records import SweepRecord, TrialRecord
from tracking.registered_version import RegisteredVersion, Registration
from tracking.release_manifest import ReleaseManifest
from tracking.storage.sweep_directory import SweepDirectory

_CLASSES_TAG = "slimsweep.classes"


def check_registry(directory: SweepDirectory, sweep: SweepRecord, uri: str | None, name: str | None) -> None:
    """Check that `register_model` can add a version under `name`, without registering anything.

    Raises:
        SlimError: The registry is unusable, or its model of that name is incompatible with the sweep.
    """
    store = MlflowExperimentClient(directory, sweep, uri)
    with store.open():
        try:
            model = store.client.get_registered_model(_get_model_name(sweep, name))
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        else:
            _require_compatible(model, sweep, is_explicit_name=bool(name))


def register_model(
    directory: SweepDirectory,
    sweep: SweepRecord,
    uri: str | None,
    trial: TrialRecord,
    manifest: ReleaseManifest,
    release_directory: Path,
    name: str | None,
    alias: str | None,
    warn: Callable[[str], None],
) -> Registration:
    """Register a model version that serves the float32 ONNX export, with the other files attached.

    Args:
        directory: The sweep directory.
        sweep: The sweep's record.
        uri: The tracking URI. None selects the sweep's `mlflow.db`.
        trial: The trial whose run receives the artifacts.
        manifest: The release's manifest, from which the version's tags are taken.
        release_directory: The directory that contains the release's files.
        name: The registered model's name. None derives it from the sweep's name.
        alias: An alias to assign to the new version.
        warn: Receives a failure to update the chart of releases, which the next release completes.

    Raises:
        SlimError: The registry is unusable, or its model of that name is incompatible with the sweep.
    """
    synchronizer = MlflowSynchronizer(directory, sweep, uri)
    run = synchronizer.get_trial_run(trial)
    store = synchronizer.store
    is_explicit_name = bool(name)
    name = _get_model_name(sweep, name)
    # The path is unique, so that releasing a trial again does not overwrite the previous version.
    artifact_path = f"release-{uuid.uuid4().hex[:8]}"
    onnx_model = onnx.load(release_directory / ONNX_FORMAT.file_name)
    tags = _build_version_tags(sweep, manifest, onnx_model)
    replaced = None
    with tempfile.TemporaryDirectory() as temporary_directory:
        _save_mlflow_model(
            onnx_model,
            Path(temporary_directory),
            [file for file in release_directory.iterdir() if file.name != ONNX_FORMAT.file_name],
        )
        with store.open():
            _create_or_adopt_model(store.client, name, sweep, is_explicit_name=is_explicit_name)
            store.upload_artifact(run, Path(temporary_directory), artifact_path)
            # A runs:/ source remains valid when the sweep directory moves.
            source = f"runs:/{run.info.run_id}/{artifact_path}"
            model_version = store.client.create_model_version(
                name, source, run.info.run_id, tags, description=_describe_version(manifest, tags)
            ).version
            if alias:
                replaced = _find_aliased_version(store.client, name, alias)
                store.client.set_registered_model_alias(name, alias, model_version)
    try:
        with store.open():
            update_release_history(store, name)
    except SlimError as error:
        warn(f"Warning: version {model_version} is registered, but is not in the chart of releases. {error}")
    return Registration(
        name=name,
        registered=RegisteredVersion.from_tags(model_version, tags),
        alias=alias,
        replaced=replaced,
        tracking_uri=redact_uri(store.uri),
    )


def _find_aliased_version(client: MlflowClient, name: str, alias: str) -> RegisteredVersion | None:
    number = client.get_registered_model(name).aliases.get(alias)
    if number is None:
        return None
    return RegisteredVersion.from_tags(number, client.get_model_version(name, str(number)).tags)


def _build_version_tags(
    sweep: SweepRecord, manifest: ReleaseManifest, onnx_model: onnx.ModelProto
) -> dict[str, str]:
    input_shape = _get_tensor_shape(onnx_model.graph.input[0])
    values = get_numeric_fields(manifest.row) | {
        "sweep": sweep.name,
        "trial": manifest.trial,
        "finetune_epochs": manifest.finetune_epochs,
        "target": manifest.row.target,
        "score_precision": manifest.row.score_precision,
        "metric": manifest.metric,
        "evaluator": manifest.evaluator,
        "input_shape": "x".join(map(str, input_shape)),
        "model_digest": sweep.model_digest,
        "data_digest": sweep.data_digest,
        "val_digest": sweep.split_digests.get("val"),
    }
    return {
        key: f"{value:.4g}" if isinstance(value, float) else str(value)
        for key, value in values.items()
        if value is not None
    }


def _describe_version(manifest: ReleaseManifest, tags: Mapping[str, str]) -> str:
    """Return plain text. MLflow renders it as Markdown, so it omits names that the user chose."""
    text = f"{manifest.row.trial}, with the input {tags['input_shape']}. "
    text += f"{manifest.metric}: {tags['map50_95']} on val"
    if "test_map50_95" in tags:
        text += f", {tags['test_map50_95']} on test"
    if "latency_ms" in tags:
        text += f". Latency: {tags['latency_ms']} ms, {tags['speedup']}× as fast as the base model"
    if manifest.row.score_precision != "fp32":
        text += (
            f". These figures are for {manifest.row.score_precision}. MLflow serves the float32 ONNX file, "
            f"whose checkpoint scores {tags['float_map50_95']} on val"
        )
    return f"{text}. The artifacts include the model card."


def _get_model_name(sweep: SweepRecord, name: str | None) -> str:
    return name or derive_model_name(sweep.name)


def _compute_classes_digest(sweep: SweepRecord) -> str:
    return hashlib.sha256(ascii((sweep.task, sweep.class_names)).encode()).hexdigest()[:16]


def _require_compatible(model: RegisteredModel, sweep: SweepRecord, *, is_explicit_name: bool) -> None:
    """Reject a registered model with another task or classes. Names such as `best` often collide."""
    classes_digest = model.tags.get(_CLASSES_TAG)
    if classes_digest not in (None, _compute_classes_digest(sweep)):
        advice = "Choose another --name." if is_explicit_name else "Give --name with another name."
        raise SlimError(f"The registry's model {model.name} is for another task or other classes. {advice}")
    # An untagged model without versions was created in advance for this release.
    if classes_digest is None and model.latest_versions and not is_explicit_name:
        raise SlimError(
            f"The registry's model {model.name} was not created by slimsweep. "
            f"Give --name with another name, or --name={model.name} to add a version to it."
        )


def _create_or_adopt_model(
    client: MlflowClient, name: str, sweep: SweepRecord, *, is_explicit_name: bool
) -> None:
    try:
        client.create_registered_model(name, {_CLASSES_TAG: _compute_classes_digest(sweep)})
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
        model = client.get_registered_model(name)
        _require_compatible(model, sweep, is_explicit_name=is_explicit_name)
        if _CLASSES_TAG not in model.tags:
            client.set_registered_model_tag(name, _CLASSES_TAG, _compute_classes_digest(sweep))


def _save_mlflow_model(model: onnx.ModelProto, output_directory: Path, extra_files: Sequence[Path]) -> None:
    """Save with MLflow's ONNX flavor, which loads without slimsweep, torch or pickle."""
    mlflow.onnx.save_model(
        model,
        str(output_directory),
        signature=ModelSignature(_build_schema(model.graph.input), _build_schema(model.graph.output)),
        # Without explicit requirements, MLflow infers them by loading the model in a subprocess.
        pip_requirements=[f"{package}=={version(package)}" for package in ("onnx", "onnxruntime")],
        onnx_execution_providers=["CPUExecutionProvider"],
        save_as_external_data=False,
        extra_files=[str(file) for file in extra_files],
    )


def _build_schema(tensors: Sequence[onnx.ValueInfoProto]) -> Schema:
    return Schema(
        [TensorSpec(np.dtype(np.float32), _get_tensor_shape(tensor), tensor.name) for tensor in tensors]
    )


def _get_tensor_shape(tensor: onnx.ValueInfoProto) -> list[int]:
    """Return the dimensions, with -1 for a dynamic one."""
    return [dim.dim_value or -1 for dim in tensor.type.tensor_type.shape.dim]
