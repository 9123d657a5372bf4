"""Successive halving (Karnin et al., 2013) by Pareto rank, among trials at the same fine-tuning epoch.

A partly trained model scores far below its final score, so it is never compared with a finished one.
"""

from collections.abc import Collection

import moocore

from slimcore.image_size import count_pixels, parse_image_size
from slimcore.latency.disturbance import is_disturbed
from slimcore.training.loop import list_validation_epochs
from sweeps.search.verdict import StopVerdict
from tracking.analysis.latency_drift import get_baseline_latency
from tracking.records import StopReason, TrialRecord

MIN_PEER_COUNT = 3
"""Trials at a rung, including the one that is ranked."""
MAP_NOISE_TOLERANCE = 0.005
"""Added to the mAP of the trial that is ranked, so that noise alone seldom stops it."""
LATENCY_NOISE_FACTOR = 1.03
"""Multiplies the latency of the trial that is ranked, so that a smaller speedup does not spare it."""


def list_rung_epochs(epoch_count: int) -> list[int]:
    """Return the first two epochs with a val score, in a schedule of `epoch_count`, unless they end it."""
    return sorted({epoch for epoch in list_validation_epochs(epoch_count)[:2] if epoch < epoch_count})


def check_pareto_rank(
    trial: TrialRecord, others: Collection[TrialRecord], epoch: int, target: str
) -> StopVerdict | None:
    """Stop a trial if at least half of the trials at a rung have a better Pareto rank.

    Args:
        trial: The trial to rank.
        others: Its potential peers. Drafts, extensions and those without a score at `epoch`, are ignored.
        epoch: The rung's fine-tuning epoch.
        target: The target whose latency is ranked.
    """
    score = _get_score(trial, epoch)
    peers = [other for other in others if other.id != trial.id and _get_score(other, epoch) is not None]
    if score is None or 1 + len(peers) < MIN_PEER_COUNT:
        return None
    baseline_ms = get_baseline_latency([*others, trial], target)
    measured_peers = [peer for peer in peers if _has_undisturbed_latency(peer, target, baseline_ms)]
    # A stopped peer is never measured, so requiring every latency could rule them out for the whole sweep.
    if _has_undisturbed_latency(trial, target, baseline_ms) and 1 + len(measured_peers) >= MIN_PEER_COUNT:
        candidates = [trial, *measured_peers]
        costs = [candidate.timings[target].latency_ratio for candidate in candidates]
    else:
        candidates = [trial, *peers]
        costs = [_estimate_cost(candidate) for candidate in candidates]
    costs[0] *= LATENCY_NOISE_FACTOR
    scores = [score + MAP_NOISE_TOLERANCE, *(_get_score(peer, epoch) or 0.0 for peer in candidates[1:])]
    ranks = moocore.pareto_rank(list(zip(scores, costs, strict=True)), maximise=[True, False])
    if 2 * (ranks < ranks[0]).sum() < len(candidates):
        return None
    best_score, best_id = max(
        (candidate_score, candidate.id)
        for candidate, candidate_score, cost in zip(candidates, scores, costs, strict=True)
        if cost <= costs[0]
    )
    message = (
        f"{score:.3f} at fine-tuning epoch {epoch}, where {best_id} had {best_score:.3f} and is no slower"
    )
    return StopVerdict(StopReason.DOMINATED, message)


def _get_score(trial: TrialRecord, epoch: int) -> float | None:
    """Return None for a draft, whose schedule is shorter, and for an extension, which is past its rungs."""
    curve = trial.curves.get("finetune", ())
    if trial.draft or trial.extends or len(curve) < epoch:
        return None
    return curve[epoch - 1].values.get("map50_95")


def _has_undisturbed_latency(trial: TrialRecord, target: str, baseline_ms: float | None) -> bool:
    return target in trial.timings and not is_disturbed(trial.timings[target], baseline_ms)


def _estimate_cost(trial: TrialRecord) -> float:
    """Return the unpruned fraction, times the input's pixel count if the sweep searches its shape."""
    assert trial.prune
    cost = 1 - trial.prune.ratio_reached
    if "imgsz" in trial.settings:
        cost *= count_pixels(parse_image_size(trial.settings["imgsz"]))
    return cost
