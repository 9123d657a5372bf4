"""Selects the next pruning ratio by bisection around a target mAP drop."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tracking.limits import DEFAULT_MAP_DROP, Limits, get_default_map_drop


@dataclass(frozen=True, kw_only=True)
class RatioObservation:
    """A pruning ratio that has been proposed, and its result."""

    ratio: float
    map_drop: float | None = None
    """None while the trial runs, and if it ended without a score."""
    is_informative: bool = True
    """False if a missed target may have a cause other than the ratio: a draft, or unproven settings."""

    def is_within_target(self, target_drop: float) -> bool:
        return self.map_drop is not None and self.map_drop <= target_drop


def get_target_drops(limits: Limits, baseline_score: float | None = None) -> dict[float, float]:
    """Return weights by target mAP drop, primary first. Defaults scale with a low `baseline_score`."""
    if limits.max_map_drop is not None:
        return {limits.max_map_drop: 1.0}
    scale = get_default_map_drop(baseline_score) / DEFAULT_MAP_DROP
    return {0.02 * scale: 1.0, 0.01 * scale: 0.7, 0.05 * scale: 0.3}


def get_drop_unit(baseline_score: float | None) -> float:
    """Return the primary target drop of a sweep without limits."""
    return next(iter(get_target_drops(Limits(), baseline_score)))


def bisect_ratio(
    observations: Sequence[RatioObservation],
    low: float,
    high: float,
    target_drops: Mapping[float, float],
    min_interval: float,
) -> float | None:
    """Return the midpoint of the widest interval in which a target drop may be crossed.

    Args:
        observations: The ratios proposed so far.
        low: The lowest ratio to return.
        high: The highest ratio to return.
        target_drops: For each target mAP drop, the weight that scales the widths of its intervals.
        min_interval: The weighted width, in log compression, at which an interval has converged.

    Returns:
        The ratio, or None if every interval has converged.
    """
    bounds = to_log_compression(low), to_log_compression(high)
    candidates = []
    for target_drop, weight in target_drops.items():
        for start, end in _list_intervals(observations, target_drop, *bounds):
            candidates.append((weight * (end - start), (start + end) / 2))
    width, midpoint = max(candidates, key=_rank_candidate)
    if width <= min_interval:
        return None
    return to_ratio(midpoint)


def is_unexplored(
    ratio: float, observations: Sequence[RatioObservation], target_drop: float, min_interval: float
) -> bool:
    """Return whether no observation is within `min_interval` of `ratio`, and no higher one met the target."""
    for observation in observations:
        if not observation.is_informative:
            continue
        distance = to_log_compression(observation.ratio) - to_log_compression(ratio)
        if abs(distance) < min_interval or (distance > 0 and observation.is_within_target(target_drop)):
            return False
    return True


def to_log_compression(ratio: float) -> float:
    """Convert a pruning ratio to a scale on which equal factors of model size are equal distances."""
    return -math.log(1 - ratio)


def to_ratio(log_compression: float) -> float:
    """Invert `to_log_compression`."""
    return 1 - math.exp(-log_compression)


def _rank_candidate(candidate: tuple[float, float]) -> tuple[float, float]:
    # Between equal widths the lower ratio is preferred, since its model is more likely to be usable.
    width, midpoint = candidate
    return round(width, 2), -midpoint


def _list_intervals(
    observations: Sequence[RatioObservation], target_drop: float, low: float, high: float
) -> list[tuple[float, float]]:
    """Bracket `target_drop` in log compression, and split the bracket at each observation without a score."""
    start = low
    for observation in observations:
        if observation.is_within_target(target_drop):
            start = max(start, to_log_compression(observation.ratio))

    end = high
    unscored_positions = []
    for observation in observations:
        if not observation.is_informative:
            continue
        position = to_log_compression(observation.ratio)
        if position <= start:
            continue
        if observation.map_drop is None:
            unscored_positions.append(position)
        else:
            end = min(end, position)
    split_positions = sorted(position for position in unscored_positions if position < end)
    return list(itertools.pairwise([start, *split_positions, end]))
