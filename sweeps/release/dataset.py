"""Reads the dataset of a release, whose train and test splits may have changed since the sweep."""

from collections.abc import Callable, Sequence

from slimcore.data.dataset import Dataset
from slimcore.data.digest import compute_evaluation_digests
from slimcore.data.reader import read_dataset
from slimcore.data.summary import summarize_dataset
from slimcore.errors import SlimError
from slimcore.yolo.checkpoint import Checkpoint
from sweeps.execution.data_transfer import fetch_from_s3
from sweeps.planning.rescoring import acquire_sweep_hardware, evaluate_stored_trial
from tracking.records import SweepRecord, TrialRecord
from tracking.storage.path import StoragePath


def read_release_dataset(sweep: SweepRecord, data: str | None, model: Checkpoint, advice: str) -> Dataset:
    """Read the dataset that a release of `sweep` is evaluated on.

    Args:
        sweep: The sweep's record.
        data: The value of `--data`. None selects the sweep's path.
        model: A model of the sweep, which the dataset is validated against.
        advice: A remedy to append to an error message.

    Raises:
        SlimError: The dataset is unreadable, or its val split is not the sweep's.
    """
    source = data or sweep.data
    if data:
        advice = f"--data must have the val split of the sweep's dataset, {sweep.data}. {advice}"
    else:
        advice = f"Pass the sweep's dataset as --data. {advice}"
    try:
        path = fetch_from_s3(source, is_dataset=True)
        dataset = read_dataset(path, model.dataset_requirements, accepted_digest=sweep.data_digest)
    except SlimError as error:
        raise SlimError(
            f"The dataset is required to evaluate the exported models. {error} {advice}"
        ) from error
    if dataset.digest != sweep.data_digest and not _has_same_val_split(sweep, dataset):
        raise SlimError(
            f"The val split of {source} has other images or labels than the sweep's. {advice} "
            "To evaluate a model on another val split, release its checkpoint with --base and --data."
        )
    return dataset


def _has_same_val_split(sweep: SweepRecord, dataset: Dataset) -> bool:
    if sweep.split_digests:
        return compute_evaluation_digests(dataset)["val"] == sweep.split_digests["val"]
    # slimsweep 0.1.0 recorded no digest for each split. Its stored scores are therefore not used.
    val = summarize_dataset(dataset)["val"]
    return (val.images, val.classes) == (sweep.images["val"], sweep.objects)


def evaluate_on_changed_dataset(
    root: StoragePath,
    sweep: SweepRecord,
    trials: Sequence[TrialRecord],
    dataset: Dataset,
    log: Callable[[str], None],
    *,
    trust: bool,
) -> list[TrialRecord]:
    """Return `trials` with their scores on `dataset`. They are cached, but no stored record changes."""
    log("The val or test split may differ from the sweep's, so every model is evaluated on this dataset.")
    hardware = acquire_sweep_hardware(sweep)
    # The digest is part of each evaluation's cache key.
    sweep = sweep.model_copy(update={"data_digest": dataset.digest})
    evaluated_trials = []
    for trial in trials:
        measures = None
        if trial.measures:
            measures = evaluate_stored_trial(root, sweep, trial, dataset, hardware, trust=trust)
        evaluated_trials.append(trial.model_copy(update={"measures": measures}))
    return evaluated_trials


def update_dataset_summary(sweep: SweepRecord, dataset: Dataset | None) -> SweepRecord:
    """Return `sweep` with the warnings and splits that a release reports.

    slimsweep 0.1.0 recorded neither the dataset's warnings nor a leaked test split. If `dataset` is None,
    the test split of such a sweep cannot be checked for leakage, so it is omitted.
    """
    if dataset:
        image_counts = {split: len(samples) for split, samples in dataset.splits.items()}
        warnings = dataset.warnings
        if dataset.digest != sweep.data_digest:
            image_counts["train"] = sweep.images["train"]
            warnings = (*warnings, _describe_dataset_change(sweep, dataset))
        digests = compute_evaluation_digests(dataset)
        return sweep.model_copy(
            update={"dataset_warnings": warnings, "images": image_counts, "split_digests": digests}
        )
    if sweep.evaluator is not None or "test" not in sweep.images:
        return sweep
    image_counts = {split: count for split, count in sweep.images.items() if split != "test"}
    warning = (
        "The test split is omitted: slimsweep 0.1.0 did not check it for images of train or val. "
        "Release without --unmeasured to check it"
    )
    warnings = (*sweep.dataset_warnings, warning)
    return sweep.model_copy(update={"dataset_warnings": warnings, "images": image_counts})


def _describe_dataset_change(sweep: SweepRecord, dataset: Dataset) -> str:
    return (
        f"The dataset has changed since the sweep, which trained on {sweep.images['train']:,} images. "
        f"The release used a copy with {len(dataset.splits['train']):,} train images and the digest "
        f"{dataset.digest}"
    )
