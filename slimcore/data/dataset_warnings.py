"""Collection of non-fatal dataset findings, one line per category."""

from slimcore.data.dataset import Dataset
from slimcore.errors import sanitize_utf8
from slimcore.image_size import ImageSize, get_height_width

MIN_VAL_IMAGES = 20
"""The standard error of a score is a jackknife estimate over this many folds of val."""


def list_val_size_warnings(image_count: int) -> tuple[str, ...]:
    """Return a warning if `image_count` val images are too few to rank models, or else an empty tuple."""
    if image_count >= MIN_VAL_IMAGES:
        return ()
    images = "1 image" if image_count == 1 else f"{image_count} images"
    return (
        f"The val split has only {images}, so differences between scores are mostly noise. "
        "Use a few hundred.",
    )


def describe_transposed_input(dataset: Dataset, imgsz: ImageSize) -> str | None:
    """Return a warning if most train images are landscape and `imgsz` is portrait, or the reverse."""
    height, width = get_height_width(imgsz)
    shapes = [sample.shape for sample in dataset.splits["train"]]
    transposed_count = sum((rows - columns) * (height - width) < 0 for rows, columns in shapes)
    if 2 * transposed_count <= len(shapes):
        return None
    return (
        f"imgsz is [height, width], and {transposed_count:,} of {len(shapes):,} train images have the "
        f"opposite orientation to [{height}, {width}]. Did you mean [{width}, {height}]?"
    )


class DatasetWarnings:
    """Accumulates the warnings of one dataset read."""

    def __init__(self) -> None:
        self._messages: list[str] = []
        self._counts: dict[str, tuple[int, str]] = {}

    def add_warning(self, message: str) -> None:
        self._messages.append(message)

    def count_occurrence(self, category: str, location: str) -> None:
        """Count one occurrence of `category`. Of possibly thousands of locations, only the first is kept."""
        count, first_location = self._counts.get(category, (0, location))
        self._counts[category] = (count + 1, first_location)

    def format_warnings(self) -> tuple[str, ...]:
        """Return the individual messages, followed by one summary line per counted category."""
        count_messages = [
            f"{category}: {count:,}, first at {first_location}"
            for category, (count, first_location) in self._counts.items()
        ]
        return tuple(map(sanitize_utf8, (*self._messages, *count_messages)))
