"""The measured models of one method in benchmarks/front.py, and the interpolation of their front."""

import math
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jobs import Result
from scipy.optimize import isotonic_regression

from tracking.records import BASELINE_TRIAL_ID


@dataclass(kw_only=True, eq=False)
class Point:
    name: str
    onnx: Path
    precision: str
    gflops: float
    params: int
    drops: dict[str, list[float]]
    """The mAP drop on each split, for each seed."""
    training: dict[str, Any] = field(default_factory=dict)
    """The arguments of `recipes.finetune_checkpoint` that reproduce this model. Empty if it is untrained."""
    speedup: float = 1.0

    def get_mean_drop(self, split: str) -> float:
        return statistics.mean(self.drops[split])


def find_bracketing_points(points: list[Point], drop: float, split: str) -> dict[Point, float]:
    """Return the two points of the front that bracket `drop`, with their drops, or its last point.

    The front is selected on val. Isotonic regression makes its drops monotone. Otherwise noise would favour
    a method with many points.
    """
    first_seed_drops = {point: point.drops["val"][0] for point in points}
    base = next(point for point in points if point.name == BASELINE_TRIAL_ID)
    front = [
        point
        for point in sorted(points, key=lambda point: point.speedup)
        if point.speedup > base.speedup
        and not any(
            other.speedup > point.speedup and first_seed_drops[other] <= first_seed_drops[point]
            for other in points
        )
    ]
    seeds = [len(point.drops[split]) for point in front]
    drops = (
        isotonic_regression([point.get_mean_drop(split) for point in front], weights=seeds).x if front else []
    )
    curve = [(base, 0.0), *zip(front, map(float, drops), strict=True)]
    last = max(index for index, (_, point_drop) in enumerate(curve) if point_drop <= drop)
    return dict(curve[last : last + 2])


def interpolate_front(points: list[Point], drop: float, split: str) -> Result:
    """Interpolate the logarithm of each metric at `drop`. Unless `bracketed`, `speedup` is a lower bound."""
    ends = find_bracketing_points(points, drop, split)
    lower, upper = next(iter(ends)), next(reversed(ends))
    fraction = (drop - ends[lower]) / (ends[upper] - ends[lower]) if upper is not lower else 0
    metrics = {
        name: getattr(lower, name) * math.pow(getattr(upper, name) / getattr(lower, name), fraction)
        for name in ("speedup", "gflops", "params")
    }
    seeds = {point.name: len(point.drops[split]) for point in ends}
    return metrics | {"bracketed": lower.name != BASELINE_TRIAL_ID and upper is not lower, "seeds": seeds}
