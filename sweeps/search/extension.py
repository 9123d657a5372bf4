"""Selects the trial whose fine-tuning the sweep's last trial continues."""

import math
from collections.abc import Mapping

from sweeps.search.history import Observation

MAX_EXTENSION_GAIN = 0.6
"""The most mAP that a second fine-tune is expected to gain, as a fraction of `drop_unit`."""
MIN_LOG2_SPEEDUP = 0.04
"""A trial that is not about 3% faster than the pick would not replace it."""


def select_trial_to_extend(
    trials: Mapping[str, Observation], target_drops: Mapping[float, float], drop_unit: float
) -> str | None:
    """Return the id of the trial that is most likely to be the pick after more fine-tuning.

    That is the fastest trial that narrowly misses a target drop, or else the fastest one within the primary
    target. Longer training changes no latency, so only the former can make the pick faster.

    Args:
        trials: The trials that may be extended, by id.
        target_drops: Weights by target mAP drop, primary first. If empty, the most accurate trial is chosen.
        drop_unit: The default primary target drop, which scales with a low baseline score.

    Returns:
        None if no trial is within or near the limits.
    """
    drops = {trial_id: trial.map_drop or 0 for trial_id, trial in trials.items()}
    latencies = {trial_id: trial.log_latency_ratio or 0 for trial_id, trial in trials.items()}

    def list_ids_within(max_drop: float) -> list[str]:
        return [trial_id for trial_id, trial in trials.items() if trial.is_within_limits(max_drop)]

    if not target_drops:
        return min(list_ids_within(math.inf), key=drops.__getitem__, default=None)
    gains: dict[str, float] = {}
    for target_drop, weight in target_drops.items():
        pick_latency = min((latencies[trial_id] for trial_id in list_ids_within(target_drop)), default=0)
        max_excess = MAX_EXTENSION_GAIN * drop_unit
        for trial_id in list_ids_within(target_drop + max_excess):
            speedup = pick_latency - latencies[trial_id]
            if speedup > MIN_LOG2_SPEEDUP:
                probability = 1 - (drops[trial_id] - target_drop) / max_excess
                gains[trial_id] = gains.get(trial_id, 0) + weight * probability * speedup
    if gains:
        return max(gains, key=gains.__getitem__)
    return min(list_ids_within(next(iter(target_drops))), key=latencies.__getitem__, default=None)
