"""Content digest of a dataset, independent of its location."""

import hashlib
from dataclasses import replace

from slimcore.data.dataset import Dataset, Sample


def compute_dataset_digest(dataset: Dataset) -> str:
    """Hash the task, class names, keypoint settings, image contents and annotations of every split."""
    settings = (dataset.channels, dataset.kpt_shape, dataset.flip_idx, dataset.oks_sigmas)
    digest = hashlib.sha256(ascii((dataset.task, sorted(dataset.names.items()), settings)).encode())
    for split, samples in sorted(dataset.splits.items()):
        digest.update(f"{split} {len(samples)}".encode())
        # Samples are ordered by path, which changes when a directory is moved, so sort by digest.
        digest.update(b"".join(sorted(map(_compute_sample_digest, samples))))
    return digest.hexdigest()


def compute_evaluation_digests(dataset: Dataset) -> dict[str, str]:
    """Return the digest of each split that models are scored on, which does not depend on train."""
    return {
        split: compute_dataset_digest(replace(dataset, splits={split: samples}))
        for split, samples in dataset.splits.items()
        if split != "train"
    }


def _compute_sample_digest(sample: Sample) -> bytes:
    arrays = [sample.classes, sample.boxes, *sample.polygons]
    if sample.keypoints is not None:
        arrays.append(sample.keypoints)
    sizes = f"{sample.sha256} {[array.size for array in arrays]}".encode()
    return hashlib.sha256(b"".join([sizes, *(array.tobytes() for array in arrays)])).digest()
