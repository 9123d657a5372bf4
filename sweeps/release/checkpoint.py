"""Releases a single checkpoint, through a temporary sweep that contains it and its base model."""

import functools
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from slimcore.config.stage_settings import TrainSettings
from slimcore.data.dataset import Dataset
from slimcore.data.reader import read_dataset
from slimcore.data.summary import summarize_dataset
from slimcore.data.write_protection import require_outside_dataset
from slimcore.errors import LimitError, SlimError
from slimcore.files import compute_sha256
from slimcore.latency.client import TargetClient
from slimcore.latency.target import HOST_TARGET_NAME, Target
from slimcore.plugins import RUNTIMES
from slimcore.yolo import checkpoint
from slimcore.yolo.evaluator import get_evaluator_version
from sweeps.config.loader import resolve_path
from sweeps.execution.data_transfer import fetch_from_s3
from sweeps.latency.connections import connect_targets
from sweeps.latency.service import create_latency_services
from sweeps.pipeline.cache import StageCacheEntry, find_input_stage
from sweeps.pipeline.stages import ExportStage, write_export
from sweeps.planning.output_directory import require_local_path
from sweeps.planning.references import require_comparable_model
from sweeps.planning.rescoring import acquire_sweep_hardware, evaluate_stored_trial
from sweeps.planning.versions import get_package_versions
from sweeps.release.options import ReleaseOptions
from sweeps.release.plan import plan_artifacts
from sweeps.release.workflow import check_destination, create_release
from tracking.analysis.baseline import diagnose_baseline
from tracking.limits import Limits
from tracking.mlflow_backend.location import DATABASE_NAME, get_shared_store_directory, read_environment_uri
from tracking.mlflow_backend.names import derive_model_name
from tracking.mlflow_backend.uri import to_sqlite_uri
from tracking.records import BASELINE_TRIAL_ID, CHECKPOINT_TRIAL_ID, SweepRecord, TrialRecord
from tracking.release_manifest import CHECKPOINT_FILE_NAME, Release
from tracking.storage.path import StoragePath
from tracking.storage.sweep_directory import SweepDirectory
from tracking.storage.trial_repository import TrialRepository

_UNSUPPORTED_OPTIONS = {
    "trial": "--trial selects a model of a sweep. Remove it.",
    "unmeasured": "A single checkpoint has no stored scores. Remove --unmeasured.",
    "finetune_epochs": "--finetune-epochs requires a sweep's recipe. Run `slimsweep finetune` instead.",
}


@dataclass(frozen=True)
class _InputModel:
    """A loaded checkpoint, with its absolute path or S3 URI and its local file."""

    source: str
    file: Path
    model: checkpoint.Checkpoint

    @classmethod
    def load(cls, source: str | Path, *, trust: bool) -> "_InputModel":
        source = resolve_path(source)
        file = Path(fetch_from_s3(str(source)))
        return cls(str(source), file, checkpoint.load_checkpoint(file, trust=trust))

    @functools.cached_property
    def weights_digest(self) -> str:
        return checkpoint.compute_weights_digest(self.model.model)


def release_checkpoint(
    path: str | Path,
    output_directory: Path,
    options: ReleaseOptions,
    limits: Limits,
    *,
    formats: Sequence[str],
    overwrite: bool,
    announce: Callable[[str], None] | None,
) -> Release:
    """Compare the checkpoint at `path` with `options.base` on `options.data`, and release it.

    Each model is evaluated and benchmarked at its own input size. The other arguments are those of
    `create_release`.

    Raises:
        LimitError: The checkpoint or an export violates a limit, or the checkpoint is the base model.
        SlimError: An input is missing or invalid, or the models are not comparable.
    """
    require_local_path(output_directory)
    if not options.base or not options.data:
        raise SlimError(f"{path} is a checkpoint, so --base and --data are required to compare it.")
    for name, message in _UNSUPPORTED_OPTIONS.items():
        if getattr(options, name):
            raise SlimError(message)
    log = announce or (lambda _: None)
    target_name = options.target or HOST_TARGET_NAME
    targets = {target_name: _create_local_target(target_name)}
    specs = plan_artifacts(formats, target_name, targets, unmeasured=False)
    data = resolve_path(options.data)
    with connect_targets(targets) as clients:
        candidate = _InputModel.load(path, trust=options.trust_model)
        base = _InputModel.load(options.base, trust=options.trust_model)
        dataset = read_dataset(fetch_from_s3(data, is_dataset=True), base.model.dataset_requirements)
    _check_candidate(candidate, base, dataset, allow_base=options.allow_base)
    sweep = _create_sweep_record(candidate, base, data, dataset, targets, options.name)
    limits.validate_names([name for name, count in sweep.objects.items() if count], targets)
    tracking_uri = options.tracking_uri or read_environment_uri() or _get_default_uri(sweep, dataset)
    options = options.model_copy(update={"base": base.source, "data": data, "tracking_uri": tracking_uri})

    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = SweepDirectory(Path(temporary_directory, "sweep"))
        directory.write_sweep(sweep)
        check_destination(directory, sweep, options, specs, output_directory, overwrite)
        repository = TrialRepository(directory)
        for trial_id, input_model in ((BASELINE_TRIAL_ID, base), (CHECKPOINT_TRIAL_ID, candidate)):
            log(f"Evaluating {input_model.source}")
            trial = _evaluate_model(
                directory.root, sweep, trial_id, input_model, dataset, options.trust_model
            )
            repository.save_trial(trial)
            _require_usable_baseline(sweep, repository[BASELINE_TRIAL_ID])
        _measure_latencies(directory.root, sweep, repository, clients, log)
        return create_release(
            directory,
            output_directory,
            options,
            limits,
            formats=formats,
            overwrite=overwrite,
            announce=announce,
            dataset=dataset,
        )


def _create_local_target(name: str) -> Target:
    if name == HOST_TARGET_NAME:
        return Target()
    if name not in RUNTIMES:
        raise SlimError(
            f"A single checkpoint is benchmarked on this machine, so --target {name} must be a runtime: "
            f"{', '.join(RUNTIMES)}."
        )
    return Target.parse({"runtime": name})


def _check_candidate(
    candidate: _InputModel, base: _InputModel, dataset: Dataset, *, allow_base: bool
) -> None:
    try:
        require_comparable_model(candidate.model, base.model, dataset)
    except SlimError as error:
        raise SlimError(f"{candidate.source} cannot be compared with --base {base.source}. {error}") from None
    is_base = (candidate.weights_digest, candidate.model.imgsz) == (base.weights_digest, base.model.imgsz)
    if is_base and not allow_base:
        raise LimitError(f"{candidate.source} is the unmodified base model. To release it, add --allow-base.")


def _create_sweep_record(
    candidate: _InputModel,
    base: _InputModel,
    data: str,
    dataset: Dataset,
    targets: Mapping[str, Target],
    model_name: str | None,
) -> SweepRecord:
    name = model_name or derive_model_name(candidate.file.stem)
    return SweepRecord(
        id=uuid.uuid4().hex,
        name=name,
        created=time.time(),
        task=base.model.task,
        class_names=tuple(dataset.names.values()),
        imgsz=base.model.imgsz,
        model=base.source,
        model_digest=compute_sha256(base.file),
        data=data,
        data_digest=dataset.digest,
        images={split: len(samples) for split, samples in dataset.splits.items()},
        objects=summarize_dataset(dataset)["val"].classes,
        trials=1,
        objectives=("map50_95", "latency_ms"),
        targets=tuple(targets),
        experiment=name,
        settings={
            "targets": {key: target.model_dump(mode="json") for key, target in targets.items()},
            "train": TrainSettings().model_dump(mode="json"),
        },
        versions=get_package_versions("mlflow"),
        evaluator=get_evaluator_version(),
        checkpoint=candidate.source,
    )


def _get_default_uri(sweep: SweepRecord, dataset: Dataset) -> str:
    """Return the store of the sweeps in `./runs` whose `tracking.registered_model` is this model's name."""
    store_directory = get_shared_store_directory(Path("runs").resolve(), sweep.name)
    require_outside_dataset(store_directory, dataset.source, dataset.task, [Path(sweep.model)])
    return to_sqlite_uri(store_directory / DATABASE_NAME)


def _evaluate_model(
    root: StoragePath,
    sweep: SweepRecord,
    trial_id: str,
    input_model: _InputModel,
    dataset: Dataset,
    trust: bool,
) -> TrialRecord:
    """Store a byte-identical copy of `input_model` and its export, and return its complete record."""
    started, model = time.time(), input_model.model

    def copy_checkpoint(destination: Path) -> None:
        destination.parent.mkdir(parents=True)
        shutil.copyfile(input_model.file, destination)

    entry = find_input_stage(root, trial_id, model.imgsz)
    weights = entry.write_file(CHECKPOINT_FILE_NAME, copy_checkpoint)
    entry.write_manifest(weights.model_copy(update={"digest": input_model.weights_digest}))
    export_entry = StageCacheEntry.from_inputs(root, ExportStage, trial_id)
    export = export_entry.write_manifest(write_export(export_entry, model))
    trial = TrialRecord(
        id=trial_id,
        status="complete",
        started=started,
        size=export.size,
        weights=weights.file,
        onnx=export.file,
        shape=checkpoint.compute_shape_digest(model.model),
        imgsz=model.imgsz,
    )
    measures = evaluate_stored_trial(root, sweep, trial, dataset, acquire_sweep_hardware(sweep), trust=trust)
    return trial.model_copy(update={"measures": measures, "ended": time.time()})


def _require_usable_baseline(sweep: SweepRecord, baseline: TrialRecord) -> None:
    if baseline.measures and diagnose_baseline(sweep, baseline):
        raise SlimError(
            f"--base {sweep.model} scores {baseline.measures.val.map50_95:.3f} on val, so no model can be "
            f"compared with it. Check that --data {sweep.data} has the classes that it was trained on."
        )


def _measure_latencies(
    root: StoragePath,
    sweep: SweepRecord,
    repository: TrialRepository,
    clients: Mapping[str, TargetClient],
    log: Callable[[str], None],
) -> None:
    for service in create_latency_services(repository, root, clients, sweep.imgsz):
        warnings = service.measure_remaining_models()
        if any(service.target not in trial.timings for trial in repository.list_trials()):
            raise SlimError(f"The latency on {service.target} could not be measured. {' '.join(warnings)}")
        for warning in warnings:
            log(warning)
