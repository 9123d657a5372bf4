"""Finds images that occur in more than one split, by the SHA-256 of their files."""

from collections.abc import Mapping
from pathlib import Path

from slimcore.data.dataset import Sample
from slimcore.data.dataset_warnings import DatasetWarnings
from slimcore.errors import SlimError

Splits = Mapping[str, list[Sample]]

MAX_LEAKED_FRACTION = 0.5


def require_independent_val(source: Path, splits: Splits) -> None:
    """Check that val mostly consists of images that are not trained on.

    Raises:
        SlimError: More than `MAX_LEAKED_FRACTION` of val's images are also in train.
    """
    leaked = _find_leaked_samples(splits, "val", "train")
    if len(leaked) > MAX_LEAKED_FRACTION * len(splits["val"]):
        raise SlimError(
            f"{source}: {len(leaked):,} of the {len(splits['val']):,} val images are also in train, such as "
            f"{leaked[0].image}. The val score would measure memorization and hide the loss from pruning. "
            "Use a val split whose images are not in train."
        )


def warn_about_leaked_val(splits: Splits, warnings: DatasetWarnings) -> None:
    """Add a warning to `warnings` if any val image is also in train."""
    for sample in _find_leaked_samples(splits, "val", "train"):
        warnings.count_occurrence(
            "Images of val that are also in train, and inflate its score", str(sample.image)
        )


def exclude_leaked_test_images(splits: Splits, warnings: DatasetWarnings) -> dict[str, list[Sample]]:
    """Remove the test images that are also in train or val, and add a warning to `warnings`.

    Returns:
        The splits, without `test` if more than `MAX_LEAKED_FRACTION` of it is leaked.
    """
    if "test" not in splits:
        return dict(splits)
    leaked_by_split = {other: _find_leaked_samples(splits, "test", other) for other in ("train", "val")}
    leaked = {sample for samples in leaked_by_split.values() for sample in samples}
    if not leaked:
        return dict(splits)

    other_splits = " or ".join(other for other, samples in leaked_by_split.items() if samples)
    example = min(sample.image for sample in leaked)
    overlap = f"{len(leaked):,} of its {len(splits['test']):,} images also occur in {other_splits}"
    if len(leaked) > MAX_LEAKED_FRACTION * len(splits["test"]):
        independent = []
    else:
        independent = [sample for sample in splits["test"] if sample not in leaked]
    if not any(len(sample.classes) for sample in independent):
        warnings.add_warning(f"The test split is skipped: {overlap}, such as {example}")
        return {"train": splits["train"], "val": splits["val"]}
    warnings.add_warning(f"The test split is scored without its leaked images: {overlap}, such as {example}")
    return {**splits, "test": independent}


def _find_leaked_samples(splits: Splits, split: str, other_split: str) -> list[Sample]:
    other_digests = {sample.sha256 for sample in splits[other_split]}
    return [sample for sample in splits[split] if sample.sha256 in other_digests]
