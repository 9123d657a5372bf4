"""Evaluates stored models again for another evaluator or a new precision. Nothing is retrained."""

from collections.abc import Callable, Iterable

import torch

from slimcore import stages
from slimcore.data.dataset import Dataset
from slimcore.export.converted_accuracy import evaluate_conversion
from slimcore.hardware import Hardware
from slimcore.latency.target import Target
from slimcore.plugins import RUNTIMES
from slimcore.results import ConvertedEvaluation, EvaluationResult
from slimcore.yolo.evaluator import get_evaluator_version
from sweeps.pipeline.cache import StageManifest, find_sweep_stage, load_stored_checkpoint
from sweeps.pipeline.stages import ConversionStage, EvaluationStage
from tracking.analysis.precision import get_target_precision, get_target_runtime, list_unevaluated_targets
from tracking.publisher import ResultPublisher
from tracking.records import SweepRecord, TrialRecord
from tracking.storage.integrity import read_manifest_fields
from tracking.storage.path import StoragePath
from tracking.storage.sweep_directory import SweepDirectory
from tracking.storage.trial_repository import TrialRepository

LogCallback = Callable[[str], None]


def acquire_sweep_hardware(sweep: SweepRecord) -> Hardware:
    """Acquire this machine's GPU if it has one, unless the sweep has `resources.gpus: 0`."""
    return Hardware.acquire("cpu" if sweep.settings.get("resources", {}).get("gpus") == 0 else None)


def find_stale_trials(trials: Iterable[TrialRecord]) -> list[TrialRecord]:
    """Return the trials whose scores are not comparable with those that this installation computes."""
    evaluator = get_evaluator_version()
    return [trial for trial in trials if trial.measures and trial.measures.evaluator != evaluator]


def update_stored_scores(
    directory: SweepDirectory,
    dataset: Dataset,
    *,
    trust: bool,
    tracking_uri: str | None = None,
    announce: LogCallback | None = None,
) -> None:
    """Replace a sweep's stale scores in its records, CSV, report and MLflow runs.

    Args:
        directory: The sweep's directory. It is locked only if a score is stale.
        dataset: The sweep's dataset.
        trust: Whether the stored checkpoints may run their own code.
        tracking_uri: The MLflow store to update, if not the sweep's own.
        announce: Receives progress messages and warnings.

    Raises:
        SlimError: The sweep is running, or the weights of a stale trial are damaged.
    """
    if not find_stale_trials(directory.read_trials()):
        return
    announce = announce or (lambda _: None)
    with directory.lock():
        sweep, repository = directory.read_sweep(), TrialRepository(directory)
        rescore_stale_trials(directory.root, sweep, repository, dataset, trust=trust, announce=announce)
        ResultPublisher(
            directory, sweep, repository, tracking_uri or sweep.tracking_uri
        ).publish_final_results(announce)


def rescore_stale_trials(
    root: StoragePath,
    sweep: SweepRecord,
    repository: TrialRepository,
    dataset: Dataset,
    *,
    trust: bool,
    announce: LogCallback,
) -> None:
    """Replace the stale scores in `repository`, and add those that a target's precision lacks.

    The caller must hold the sweep's lock.
    """
    trials = repository.list_trials()
    stale_ids = {trial.id for trial in find_stale_trials(trials)}
    pending_trials = [
        trial for trial in trials if trial.id in stale_ids or _list_missing_targets(sweep, trial)
    ]
    if not pending_trials:
        return
    if stale_ids:
        announce(
            f"The stored scores come from another evaluator. Evaluating {len(stale_ids)} models again with "
            f"{get_evaluator_version()}. Nothing is retrained."
        )
    else:
        announce(f"Evaluating {len(pending_trials)} models in the precision of each target.")
    hardware = acquire_sweep_hardware(sweep)
    # Records change only after every evaluation has succeeded, so that a failure leaves them comparable.
    results = {}
    for trial in pending_trials:
        results[trial.id] = evaluate_stored_trial(root, sweep, trial, dataset, hardware, trust=trust)
        announce(f"Evaluated {trial.id} ({len(results)} of {len(pending_trials)}).")
    for trial_id, measures in results.items():
        repository.update_trial(trial_id, measures=measures)
    torch.cuda.empty_cache()


def evaluate_stored_trial(
    root: StoragePath,
    sweep: SweepRecord,
    trial: TrialRecord,
    dataset: Dataset,
    hardware: Hardware,
    *,
    trust: bool,
) -> EvaluationResult:
    """Score `trial.weights` in float32 and in each target's precision, or return the cached results.

    A file that has been evaluated or timed keeps its floating-point layers, so its latency stays valid.

    Raises:
        DamagedFileError: The checkpoint does not match its manifest.
    """
    file = str(trial.weights)
    measures = evaluate_stored_model(root, sweep, file, dataset, hardware, trust=trust)
    converted: dict[str, ConvertedEvaluation] = {}
    for name, target in _list_missing_targets(sweep, trial.model_copy(update={"measures": measures})).items():
        key = str(target.conversion_key)
        if key in converted:
            continue
        model = load_stored_checkpoint(root, file, trust=trust)
        inputs = (read_manifest_fields(root, file)["digest"], get_evaluator_version(), key)
        stage = find_sweep_stage(root, sweep, ConversionStage, *inputs, imgsz=model.imgsz)
        manifest = stage.read_manifest()
        if manifest is None:
            float_layers = _get_fixed_float_layers(trial, name, target)
            evaluation = evaluate_conversion(
                model, dataset, target, hardware, measures.val.map50_95, float_layers
            )
            manifest = stage.write_manifest(StageManifest(converted=evaluation))
        assert manifest.converted
        converted[key] = manifest.converted
    return measures.model_copy(update={"converted": converted})


def _list_missing_targets(sweep: SweepRecord, trial: TrialRecord) -> dict[str, Target]:
    """Return `list_unevaluated_targets` by name, except a former target whose plugin is not installed."""
    targets = {}
    for name in list_unevaluated_targets(sweep, trial):
        runtime = get_target_runtime(sweep, name)
        if runtime in RUNTIMES:
            # Scoring reads only these two settings, which alone are not a valid `command` target.
            targets[name] = Target().model_copy(
                update={"runtime": runtime, "precision": get_target_precision(sweep, name)}
            )
    return targets


def _get_fixed_float_layers(trial: TrialRecord, target_name: str, target: Target) -> tuple[str, ...] | None:
    """Return None if the trial has no file in the target's precision yet."""
    if trial.measures and target.conversion_key in trial.measures.converted:
        return trial.measures.get_float_layers(target.conversion_key)
    measurement = trial.timings.get(target_name)
    if measurement and measurement.precision == target.precision:
        return measurement.float_layers
    return None


def evaluate_stored_model(
    root: StoragePath, sweep: SweepRecord, file: str, dataset: Dataset, hardware: Hardware, *, trust: bool
) -> EvaluationResult:
    """Score the stored checkpoint `file`, or return the result that this evaluator has cached for it.

    Raises:
        DamagedFileError: `file` does not match its manifest.
    """
    model = load_stored_checkpoint(root, file, trust=trust)
    weights_digest = read_manifest_fields(root, file)["digest"]
    stage = find_sweep_stage(
        root, sweep, EvaluationStage, weights_digest, get_evaluator_version(), imgsz=model.imgsz
    )
    manifest = stage.read_manifest()
    if manifest is None:
        measures = stages.evaluate_model(model, dataset, hardware, sweep.settings["train"]["batch"])
        manifest = stage.write_manifest(StageManifest(measures=measures))
    assert manifest.measures
    return manifest.measures
