"""Plans the trial count of a sweep and the epoch count of each stage."""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from slimcore.config import duration
from slimcore.config.stage_settings import TrainingStageName
from sweeps.config.schema import SweepSettings
from sweeps.planning.estimation import CostEstimate, Workload
from sweeps.planning.resources import TrialResources
from tracking.records import SweepRecord

MIN_TRIAL_ROUNDS = 3
"""Sequential rounds of trials that must fit in `time`, since the search learns only from finished trials."""
MIN_WARM_START_TRIALS = 3
"""The earlier sweep's best settings, a correction of their size, and the extension of the better one."""
MAX_DRAFTS = 2
DRAFT_EPOCH_FRACTION = 0.25
MIN_TRIALS_TO_EXTEND = 5
"""With fewer trials and no warm start, the last one is still needed to locate the size."""


@dataclass(frozen=True, kw_only=True)
class SweepBudget:
    trials: int | None
    """None means as many as fit in `time`."""
    drafts: int
    """The number of initial low-fidelity trials, which give an early Pareto front and guide the search."""
    extend_pick: bool
    epochs: dict[str, int]
    estimate: CostEstimate

    @property
    def draft_epochs(self) -> int:
        return math.ceil(DRAFT_EPOCH_FRACTION * self.epochs["finetune"])


def plan_budget(
    settings: SweepSettings,
    stages: Sequence[TrainingStageName],
    workload: Workload,
    allocation: TrialResources,
    previous_sweep: SweepRecord | None,
) -> SweepBudget:
    """Fill in the trial, draft and epoch counts that neither `settings` nor the resumed sweep specifies."""
    seconds = duration.parse_duration(settings.time) if settings.time else math.inf
    trials = settings.trials
    if not settings.time:
        default_trials = max(10, 4 * allocation.slots)
        if settings.warm_start:
            default_trials = max(MIN_WARM_START_TRIALS, default_trials // 3)
        trials = trials or (previous_sweep and previous_sweep.trials) or default_trials
    max_trials = trials or sys.maxsize
    min_trials = min(max_trials, MIN_TRIAL_ROUNDS * allocation.slots)
    # Select the largest epoch counts that fit in the time limit, or else the smallest.
    for epochs in _iterate_epoch_candidates(
        settings, stages, len(workload.dataset.splits["train"]), previous_sweep
    ):
        minimum_cost = workload.estimate_cost(epochs, allocation, min_trials)
        if minimum_cost.seconds <= seconds:
            break
    drafts = settings.drafts
    if drafts is None:
        # Drafts locate the useful ratios, which an earlier sweep or a size limit already does.
        is_located = settings.warm_start or settings.limits.get_preference() == "accuracy"
        uses_drafts = settings.has_guided_size_search and not settings.finetune.epochs and not is_located
        drafts = min(MAX_DRAFTS, allocation.slots, max_trials // 5) if uses_drafts else 0
    full_trial_count = min(
        max_trials - (1 - DRAFT_EPOCH_FRACTION) * drafts,
        seconds / minimum_cost.trial_seconds * allocation.slots,
    )
    estimate = workload.estimate_cost(epochs, allocation, full_trial_count)
    estimate = estimate.model_copy(update={"seconds": min(seconds, estimate.seconds)})
    extend_pick = _resolve_extend_pick(settings, max_trials, previous_sweep)
    return SweepBudget(
        trials=trials, drafts=drafts, extend_pick=extend_pick, epochs=epochs, estimate=estimate
    )


def _resolve_extend_pick(
    settings: SweepSettings, max_trials: int, previous_sweep: SweepRecord | None
) -> bool:
    if settings.extend_pick is not None:
        return settings.extend_pick
    if previous_sweep:
        return bool(previous_sweep.settings.get("extend_pick"))
    # A list of ratios is a grid, in which every trial has a point to cover.
    if settings.finetune.epochs or not settings.has_ratio_range:
        return False
    return max_trials >= (MIN_WARM_START_TRIALS if settings.warm_start else MIN_TRIALS_TO_EXTEND)


def _iterate_epoch_candidates(
    settings: SweepSettings,
    stages: Sequence[TrainingStageName],
    image_count: int,
    previous_sweep: SweepRecord | None,
) -> Iterator[dict[str, int]]:
    """Yield the default epoch counts, then decreasing ones. Counts that are already set stay fixed."""
    fixed_epochs = {stage: getattr(settings, stage).epochs for stage in stages}
    if previous_sweep:
        fixed_epochs = {
            stage: count or previous_sweep.settings[stage]["epochs"] for stage, count in fixed_epochs.items()
        }
    for step in range(110):
        scaled_epochs = {
            stage: 0.95**step * getattr(settings, stage).resolve_epochs(stage, image_count)
            for stage in stages
        }
        yield {stage: fixed_epochs[stage] or max(1, round(scaled_epochs[stage])) for stage in stages}
