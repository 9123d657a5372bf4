"""Extra fine-tuning of the model to release. It is a cached stage, so it is resumable and runs once."""

from slimcore import stages
from slimcore.api import ProgressCallback, run_training
from slimcore.config.stage_settings import FinetuneSettings, TrainSettings
from slimcore.data.dataset import Dataset
from slimcore.hardware import Hardware
from slimcore.locks import acquire_file_lock
from slimcore.training.batch_size import find_max_batch_size, scale_learning_rate
from slimcore.training.loop import TrainingProgress
from slimcore.yolo.checkpoint import Checkpoint
from sweeps.pipeline.cache import (
    StageCacheEntry,
    StageManifest,
    load_stored_checkpoint,
    save_stage_checkpoint,
)
from sweeps.pipeline.cache_keys import StageType
from sweeps.planning.rescoring import acquire_sweep_hardware, evaluate_stored_trial
from tracking.records import SweepRecord, TrialRecord
from tracking.storage.integrity import DamagedFileError
from tracking.storage.path import StoragePath


class ExtraFinetuneStage(StageType):
    """The cache entry of a release's additional fine-tuning."""

    name = "further"
    version = 1


def run_extra_finetune(
    root: StoragePath,
    sweep: SweepRecord,
    trial: TrialRecord,
    epochs: int,
    model: Checkpoint,
    base_model: Checkpoint,
    dataset: Dataset,
    on_progress: ProgressCallback | None,
    *,
    trust: bool,
) -> TrialRecord:
    """Fine-tune a trial for `epochs` more epochs, unless a valid result is cached, and evaluate it.

    Args:
        root: The sweep's directory.
        sweep: The sweep, whose recipe is used.
        trial: The trial to start from.
        epochs: The number of additional epochs.
        model: The trial's model.
        base_model: The unpruned model, which is the distillation teacher.
        dataset: The sweep's dataset, whose train split may have changed.
        on_progress: Called with the training progress.
        trust: Whether a stored checkpoint may execute code when it is loaded.

    Returns:
        The record of the new model, with the current evaluator's scores.
    """
    data_inputs = [] if dataset.digest == sweep.data_digest else [dataset.digest]
    stage = StageCacheEntry.from_inputs(root, ExtraFinetuneStage, trial.weights, epochs, *data_inputs)
    # The digest is also part of the evaluation's cache key.
    sweep = sweep.model_copy(update={"data_digest": dataset.digest})
    hardware = acquire_sweep_hardware(sweep)
    # Releases into different directories share the stage, and `write_manifest` deletes other attempts.
    with acquire_file_lock(stage.key):
        manifest = _read_verified_manifest(stage, trust)
        if not manifest:
            trained_model = _finetune_checkpoint(
                stage, sweep, epochs, model, base_model, dataset, hardware, on_progress
            )
            manifest = stage.write_manifest(save_stage_checkpoint(stage, trained_model))
    assert manifest.file
    trained_trial = trial.model_copy(update={"id": f"{trial.id}+{epochs}", "weights": manifest.file})
    evaluation = evaluate_stored_trial(root, sweep, trained_trial, dataset, hardware, trust=trust)
    return trained_trial.model_copy(update={"measures": evaluation})


def _read_verified_manifest(stage: StageCacheEntry, trust: bool) -> StageManifest | None:
    """Return None if the stage must be trained. Loading also verifies the digest of a format-1 stage."""
    manifest = stage.read_manifest()
    if not manifest or not manifest.file:
        return None
    try:
        load_stored_checkpoint(stage.root, manifest.file, trust=trust)
    except DamagedFileError:
        return None
    return manifest


def _finetune_checkpoint(
    stage: StageCacheEntry,
    sweep: SweepRecord,
    epochs: int,
    model: Checkpoint,
    base_model: Checkpoint,
    dataset: Dataset,
    hardware: Hardware,
    on_progress: ProgressCallback | None,
) -> Checkpoint:
    recipe = FinetuneSettings.parse(sweep.settings["finetune"])
    train_settings = TrainSettings.parse(sweep.settings["train"])
    batch_size = find_max_batch_size(base_model, dataset, train_settings, hardware)
    lr = scale_learning_rate(recipe.lr, train_settings.batch, batch_size)
    # A run shorter than the sweep's would not recover the accuracy that the full learning rate loses.
    lr *= min(1, epochs / (recipe.epochs or epochs))
    finetune_settings = recipe.model_copy(update={"epochs": epochs, "lr": lr})
    train_settings = train_settings.model_copy(update={"batch": batch_size})
    with stage.resume_path.open_local_copy() as state_path:

        def report_progress(progress: TrainingProgress) -> None:
            if progress.is_state_saved:
                stage.resume_path.upload_from(state_path)
            if on_progress:
                on_progress(progress)

        return run_training(
            stages.finetune_model(
                model, dataset, finetune_settings, train_settings, hardware, state_path, base=base_model
            ),
            report_progress,
            out_of_memory_advice="Free GPU memory and rerun the command, or remove --finetune-epochs.",
        )
