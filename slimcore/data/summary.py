"""Image and object counts of a dataset, per split and class."""

from collections import Counter

from slimcore.data.dataset import Dataset, Sample
from slimcore.results import Result


class SplitSummary(Result):
    """The image and object counts of one split."""

    images: int
    objects: int
    """A classification image counts as one object."""
    backgrounds: int
    """Images without objects."""
    classes: dict[str, int]
    """Object count by class name, in the model's order. Classes with the same name are summed."""


def summarize_dataset(dataset: Dataset) -> dict[str, SplitSummary]:
    return {split: _summarize_split(samples, dataset.names) for split, samples in dataset.splits.items()}


def _summarize_split(samples: list[Sample], names: dict[int, str]) -> SplitSummary:
    counts = Counter(names[int(cls)] for sample in samples for cls in sample.classes.tolist())
    return SplitSummary(
        images=len(samples),
        objects=counts.total(),
        backgrounds=sum(not len(sample.classes) for sample in samples),
        classes={name: counts[name] for _, name in sorted(names.items())},
    )
