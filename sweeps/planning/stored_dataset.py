"""Reads the dataset of a stored sweep."""

from slimcore.data.dataset import Dataset
from slimcore.data.digest import compute_evaluation_digests
from slimcore.data.reader import read_dataset
from slimcore.errors import SlimError
from sweeps.execution.data_transfer import fetch_from_s3
from sweeps.pipeline.cache import load_stored_checkpoint
from tracking.records import SweepRecord, TrialRecord
from tracking.storage.path import StoragePath


def read_sweep_dataset(root: StoragePath, sweep: SweepRecord, trial: TrialRecord) -> Dataset:
    """Read `sweep.data` for the model of `trial`, which is loaded from `root` without running its code.

    Raises:
        SlimError: The model or the dataset is unreadable, or val or test may have changed since the sweep.
    """
    model = load_stored_checkpoint(root, str(trial.weights), trust=False)
    path = fetch_from_s3(sweep.data, is_dataset=True)
    dataset = read_dataset(path, model.dataset_requirements, accepted_digest=sweep.data_digest)
    if not has_same_evaluation_splits(sweep, dataset):
        raise SlimError(f"The images or labels of {sweep.data} have changed since the sweep.")
    return dataset


def has_same_evaluation_splits(sweep: SweepRecord, dataset: Dataset) -> bool:
    """Return whether `dataset` is known to have the val and test splits that `sweep` was scored on."""
    return dataset.digest == sweep.data_digest or compute_evaluation_digests(dataset) == sweep.split_digests
