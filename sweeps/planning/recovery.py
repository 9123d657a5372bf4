"""Finds a resumed sweep's damaged files, and rebuilds them or requeues the trials that wrote them."""

from collections.abc import Callable

from sweeps.pipeline.cache import StageCacheEntry, find_sweep_stage, load_stored_checkpoint
from sweeps.pipeline.stages import ExportStage, write_export
from tracking.records import SweepRecord, TrialRecord
from tracking.storage.integrity import DamagedFileError, find_damaged_weights, verify_stored_file
from tracking.storage.path import StoragePath
from tracking.storage.trial_repository import TrialRepository

WarningCallback = Callable[[str], None]


def recover_damaged_files(
    root: StoragePath, sweep: SweepRecord, repository: TrialRepository, *, trust: bool, warn: WarningCallback
) -> None:
    """Leave no record that refers to a damaged file. The caller must hold the sweep's lock.

    A trial whose weights are damaged loses its scores and runs again. A damaged export is rebuilt here.
    A damaged intermediate stage is rebuilt by the first trial that needs it.
    """
    errors = _invalidate_damaged_format_1_stages(root, trust=trust)
    for trial_id, error in find_damaged_weights(root, repository.list_trials()).items():
        cause = errors.get(str(repository[trial_id].weights), error)
        warn(f"{cause.path} {cause.problem}, so {trial_id} runs again.")
        repository.update_trial(trial_id, status="running", measures=None, weights=None, ended=None)
    for trial in repository.list_trials():
        if not trial.onnx:
            continue
        try:
            verify_stored_file(root, trial.onnx)
        except DamagedFileError as error:
            file = None
            # An unfinished trial exports its model itself when it runs again.
            if trial.weights:
                warn(f"{error.path} {error.problem}, so {trial.id} is exported again.")
                file = _rebuild_export(root, sweep, trial, trust=trust)
            repository.update_trial(trial.id, onnx=file)


def _invalidate_damaged_format_1_stages(root: StoragePath, *, trust: bool) -> dict[str, DamagedFileError]:
    """Without a SHA-256, only loading a checkpoint shows whether it has the weights that were written."""
    errors = {}
    for entry in (root / "stages").list_entries():
        if entry.is_file:
            continue
        stage = StageCacheEntry(root, entry.base_name)
        manifest = stage.read_unverified_manifest()
        if manifest and manifest.file and manifest.digest and not manifest.sha256:
            try:
                load_stored_checkpoint(root, manifest.file, trust=trust)
            except DamagedFileError as error:
                errors[manifest.file] = error
                stage.invalidate()
    return errors


def _rebuild_export(root: StoragePath, sweep: SweepRecord, trial: TrialRecord, *, trust: bool) -> str | None:
    stage = find_sweep_stage(root, sweep, ExportStage, trial.shape, imgsz=trial.imgsz)
    manifest = stage.read_manifest()
    if manifest is None:
        model = load_stored_checkpoint(root, str(trial.weights), trust=trust)
        manifest = stage.write_manifest(write_export(stage, model))
    return manifest.file
