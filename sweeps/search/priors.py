"""Maps an earlier sweep's trials into this sweep's search space."""

import math
from collections.abc import Sequence

from slimcore.image_size import get_height_width, parse_image_size
from sweeps.search.history import ShapeObservation
from sweeps.search.space import SearchParams, SearchSpace
from tracking.records import PriorTrial

EQUIVALENT_SHAPE_DROP = 0.005
"""Shapes with the same longer side differ only in padding if their unpruned scores are this close."""


def convert_prior_params(
    prior: PriorTrial, space: SearchSpace, shapes: Sequence[ShapeObservation]
) -> SearchParams:
    """Return the point of `space` that is closest to `prior`. `shapes` are this sweep's evaluated shapes."""
    params = space.find_nearest_params(prior.settings)
    if space.shapes and shapes and prior.settings.get("imgsz") not in space.shapes:
        params["imgsz"] = _find_nearest_shape(prior, shapes).imgsz
    return params


def compute_prior_metrics(prior: PriorTrial, baseline_score: float) -> dict[str, float | None]:
    """Return the metrics that the trial would have in this sweep, if its drop and speedup were unchanged."""
    return {
        "ratio_reached": prior.ratio_reached,
        "params": prior.params,
        "gflops": prior.gflops,
        "map_drop": prior.map_drop,
        "map50_95": None if prior.draft_epochs else baseline_score - prior.map_drop,
        "log_latency_ratio": -math.log2(prior.speedup),
    }


def _find_nearest_shape(prior: PriorTrial, shapes: Sequence[ShapeObservation]) -> ShapeObservation:
    """Return the shape with the closest resolution, and the fastest of those that are equally accurate."""

    def compute_distance(shape: ShapeObservation) -> float:
        longer_side = max(get_height_width(parse_image_size(shape.imgsz)))
        return abs(math.log(longer_side / max(get_height_width(prior.imgsz))))

    min_distance = min(map(compute_distance, shapes))
    nearest_shapes = [shape for shape in shapes if compute_distance(shape) == min_distance]
    max_drop = min(shape.map_drop for shape in nearest_shapes) + EQUIVALENT_SHAPE_DROP
    accurate_shapes = [shape for shape in nearest_shapes if shape.map_drop <= max_drop]
    return max(accurate_shapes, key=lambda shape: shape.log_speedup)
