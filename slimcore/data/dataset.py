"""In-memory representation of a validated dataset. No later stage parses label files."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from slimcore.results import Task


@dataclass(frozen=True, kw_only=True)
class DatasetRequirements:
    """The constraints that a model and its training settings impose on a dataset."""

    task: Task
    names: dict[int, str] | None = None
    """The head's class names by id. None for an architecture, which adopts the dataset's."""
    channels: int | None = None
    kpt_shape: tuple[int, int] | None = None
    single_cls: bool = False
    """Whether the model was trained with every class mapped to id 0."""
    classes: tuple[int, ...] | None = None
    """The class ids that training was restricted to. None means all classes."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Sample:
    """One image and its annotations, in normalized coordinates (0 to 1)."""

    image: Path
    sha256: str
    """Digest of the image file."""
    shape: tuple[int, int]
    """Height and width, after EXIF rotation."""
    classes: NDArray[np.float32]
    """Shape (n,). A classified image has one class and no boxes."""
    boxes: NDArray[np.float32]
    """Shape (n, 4): center x, center y, width, height."""
    polygons: list[NDArray[np.float32]] = field(default_factory=list)
    """One array of shape (points, 2) per object, or an empty list."""
    keypoints: NDArray[np.float32] | None = None
    """Shape (n, keypoints, 3), for pose."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Dataset:
    """A validated dataset, as returned by `read_dataset`."""

    source: Path
    """The YAML file, or the classification directory."""
    root: Path
    """The directory that the split paths were resolved against."""
    task: Task
    names: dict[int, str]
    splits: dict[str, list[Sample]]
    """Always has `train` and `val`. Has `test` if it is labelled, excluding images of the other splits."""
    digest: str
    """Changes with any image, label or class name, but not when the dataset is moved or copied."""
    channels: int = 3
    kpt_shape: tuple[int, int] | None = None
    flip_idx: tuple[int, ...] = ()
    oks_sigmas: tuple[float, ...] = ()
    warnings: tuple[str, ...] = ()
    """Non-fatal findings to report, such as clipped boxes or a skipped split."""
