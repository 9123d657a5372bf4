"""Selects the early-stopping rules of a sweep. Each is a pure function of the records."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from sweeps.config.schema import SweepSettings
from sweeps.search.screening import BaselineLatencies, check_constraints, check_speedup
from sweeps.search.successive_halving import check_pareto_rank, list_rung_epochs
from sweeps.search.verdict import StopVerdict
from tracking.limits import Limits
from tracking.records import StopReason, TrialRecord


@dataclass(frozen=True, kw_only=True)
class EarlyStoppingPolicy:
    """Decides whether a pruned model is worth fine-tuning, and whether its fine-tuning is worth finishing."""

    limits: Limits
    targets: tuple[str, ...]
    requires_speedup: bool
    """Whether a pruned model must be faster than the baseline on some target."""
    rung_epochs: tuple[int, ...]
    """The fine-tuning epochs at which trials are ranked."""

    @classmethod
    def from_settings(cls, settings: SweepSettings) -> Self:
        # With a third objective, a trial can be on the front although it is neither faster nor more accurate.
        is_enabled = settings.stop_early and len(settings.objectives) == 2
        return cls(
            limits=settings.limits,
            targets=tuple(settings.targets),
            requires_speedup=is_enabled,
            rung_epochs=tuple(list_rung_epochs(settings.finetune.epochs or 0)) if is_enabled else (),
        )

    @property
    def target(self) -> str:
        """The target whose latency is the objective."""
        return self.targets[0]

    def needs_latency(self, trial: TrialRecord) -> bool:
        """Return whether a stopping decision depends on the trial's latency."""
        has_limit = bool(self.limits.max_latency_ms or self.limits.max_latency_p95_ms)
        return has_limit or (self.requires_speedup and trial.is_searched)

    def check_pruned_model(
        self, trial: TrialRecord, baseline_latencies: BaselineLatencies
    ) -> StopVerdict | None:
        """Check the size and the latencies known so far."""
        verdict = check_constraints(trial, baseline_latencies, self.limits, self.target)
        if verdict is None and self.requires_speedup:
            return check_speedup(trial, self.targets, baseline_latencies)
        return verdict

    def check_rung(self, trial: TrialRecord, trials: Iterable[TrialRecord], epoch: int) -> StopVerdict | None:
        """Rank `trial` among those of `trials` that have reached the fine-tuning epoch `epoch`."""
        # An intermediate score cannot be evaluated again, so one from another evaluator is left out.
        evaluator = _get_evaluator(trial, epoch)
        peers = [
            peer
            for peer in trials
            if count_finetune_epochs(peer) >= epoch and _get_evaluator(peer, epoch) == evaluator
        ]
        return check_pareto_rank(trial, peers, epoch, self.target)

    def should_requeue(self, trial: TrialRecord, baseline_latencies: BaselineLatencies) -> bool:
        """Return whether `trial` was stopped by a limit or a latency that no longer applies."""
        was_screened_out = trial.stop_reason in (StopReason.LIMIT_EXCEEDED, StopReason.NO_SPEEDUP)
        return was_screened_out and self.check_pruned_model(trial, baseline_latencies) is None


def count_finetune_epochs(trial: TrialRecord) -> int:
    return len(trial.curves.get("finetune", ()))


def _get_evaluator(trial: TrialRecord, epoch: int) -> str | None:
    return trial.curves["finetune"][epoch - 1].evaluator
