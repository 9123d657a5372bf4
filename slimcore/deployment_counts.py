"""Packs detection counts by confidence, so that any threshold can be applied without another evaluation."""

import base64
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slimcore.results import DeploymentCounts

BIN_COUNT = 100
"""Bin `i` counts the detections whose confidence is in (i / 100, (i + 1) / 100]."""
MIN_CONFIDENCE = 1 / BIN_COUNT
"""The lowest supported threshold. Bin 0 is empty."""
OBJECT_SIZES = {"small": 0.0, "medium": 0.05, "large": 0.15, "xlarge": 0.45}
"""The lower bound of each size: the square root of the box's area, divided by the image's longer side."""

CountArray = NDArray[np.int64]


class CountTables(NamedTuple):
    """Detection counts, with one row per confidence bin or threshold."""

    true_positives: CountArray
    """One column per class."""
    false_positives: CountArray
    """One column per class."""
    size_true_positives: CountArray
    """One column per object size."""


def pack_counts(
    class_names: Sequence[str], class_objects: Sequence[int], size_objects: Sequence[int], bins: CountTables
) -> DeploymentCounts:
    """Create the record of `bins`, which has one row per confidence bin. Classes of one name are summed."""
    indices_by_name = {name: index for index, name in enumerate(dict.fromkeys(class_names))}
    name_indices = [indices_by_name[name] for name in class_names]

    def sum_by_name(counts: CountArray) -> CountArray:
        sums = np.zeros((len(indices_by_name), *counts.shape[1:]), np.int64)
        np.add.at(sums, name_indices, counts)
        return sums

    histograms = np.vstack(
        [sum_by_name(bins.true_positives.T), sum_by_name(bins.false_positives.T), bins.size_true_positives.T]
    )
    # Grouping the bytes by significance compresses better, since most high bytes are zero.
    byte_planes = histograms.astype("<u4", order="C").view(np.uint8).reshape(-1, 4).T
    return DeploymentCounts(
        class_names=tuple(indices_by_name),
        class_objects=tuple(sum_by_name(np.array(class_objects)).tolist()),
        size_objects=tuple(size_objects),
        histograms=base64.b64encode(zlib.compress(byte_planes.tobytes())).decode(),
    )


def unpack_counts(counts: DeploymentCounts) -> CountTables:
    """Return cumulative counts: row `i` has the detections whose confidence exceeds `i / BIN_COUNT`."""
    byte_planes = np.frombuffer(zlib.decompress(base64.b64decode(counts.histograms)), np.uint8).reshape(4, -1)
    bins = np.ascontiguousarray(byte_planes.T).view("<u4").reshape(-1, BIN_COUNT)
    cumulative = bins[:, ::-1].cumsum(axis=1, dtype=np.int64)[:, ::-1].T
    class_count = len(counts.class_names)
    return CountTables(*np.hsplit(cumulative, [class_count, 2 * class_count]))


def get_threshold_index(conf: float) -> int:
    """Return the row of `unpack_counts` for the threshold `conf`, which is a multiple of 0.01."""
    return round(conf * BIN_COUNT)
