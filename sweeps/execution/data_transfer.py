"""Transfers inputs from S3 to the driver, and from the driver to the other nodes."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from slimcore.data.dataset import Dataset, Sample
from slimcore.errors import SlimError
from slimcore.files import compute_sha256, write_atomically
from slimcore.locks import acquire_file_lock
from slimcore.offline import get_cache_directory
from sweeps.execution.s3_download import download_dataset, download_file
from tracking.storage.path import StoragePath

_TRANSFER_BATCH_SIZE = 32


def fetch_from_s3(uri: str, *, is_dataset: bool = False) -> str:
    """Get the path of an up-to-date local copy of an S3 object. A local path is returned unchanged.

    Args:
        uri: A path, or `s3://BUCKET/KEY`.
        is_dataset: Whether `uri` is a dataset YAML or directory, whose images and labels are also copied.

    Raises:
        SlimError: The object does not exist, or cannot be downloaded.
    """
    if "://" not in uri:
        return uri
    source = StoragePath.from_uri(uri)
    if not source.exists():
        raise SlimError(f"{uri} does not exist. Check the bucket and the path.")
    with acquire_file_lock("fetching"):
        return str(download_dataset(source) if is_dataset else download_file(source))


def fetch_dataset_from_driver(dataset: Dataset, read_files: Callable[[list[Path]], list[bytes]]) -> Dataset:
    """Copy the dataset's images into this node's cache, which is keyed by SHA-256.

    A cached image is reused if it matches its digest.

    Args:
        dataset: The dataset, with image paths on the driver.
        read_files: Returns the contents of the files at the given paths on the driver.

    Returns:
        The dataset with image paths in the cache.

    Raises:
        SlimError: An image on the driver no longer matches its digest.
    """
    cache_directory = get_cache_directory("images")

    def get_cached_path(sample: Sample) -> Path:
        return cache_directory / sample.sha256[:2] / f"{sample.sha256}{sample.image.suffix}"

    def is_cached(sample: Sample) -> bool:
        path = get_cached_path(sample)
        return path.is_file() and compute_sha256(path) == sample.sha256

    samples = {get_cached_path(sample): sample for split in dataset.splits.values() for sample in split}
    # Hashed outside the lock, so that a node's workers verify the cache in parallel.
    missing_samples = [sample for sample in samples.values() if not is_cached(sample)]
    with acquire_file_lock("fetching"):
        # Another worker may have fetched them while this one waited for the lock.
        missing_samples = [sample for sample in missing_samples if not is_cached(sample)]
        for start in range(0, len(missing_samples), _TRANSFER_BATCH_SIZE):
            batch = missing_samples[start : start + _TRANSFER_BATCH_SIZE]
            for sample, content in zip(batch, read_files([sample.image for sample in batch]), strict=True):
                if hashlib.sha256(content).hexdigest() != sample.sha256:
                    raise SlimError(f"{sample.image} was modified after the sweep started. Restore it.")
                with write_atomically(get_cached_path(sample)) as temporary_path:
                    temporary_path.write_bytes(content)
    splits = {
        name: [replace(sample, image=get_cached_path(sample)) for sample in split]
        for name, split in dataset.splits.items()
    }
    return replace(dataset, splits=splits)
