"""Selects the scores that apply to a target: those of the file in the target's precision."""

from collections.abc import Sequence
from typing import Any

from slimcore.latency.target import get_conversion_key
from slimcore.results import EvaluationResult, LatencyMeasurement
from tracking.analysis.latency_drift import get_baseline_latency
from tracking.records import BASELINE_TRIAL_ID, SweepRecord, TrialRecord


def get_target_precision(sweep: SweepRecord, target: str) -> str:
    """Return the `precision` setting of a current or former target."""
    return _get_target_settings(sweep, target).get("precision", "fp32")


def get_target_runtime(sweep: SweepRecord, target: str) -> str:
    """Return the `runtime` setting of a current or former target."""
    return _get_target_settings(sweep, target).get("runtime", "onnxruntime")


def get_target_profile(sweep: SweepRecord, target: str) -> str:
    """Return the `profile` setting of a current or former target."""
    return _get_target_settings(sweep, target).get("profile", "none")


def list_unevaluated_targets(sweep: SweepRecord, trial: TrialRecord) -> list[str]:
    """List the targets in whose precision an evaluated trial has no scores.

    A former target counts only if the trial has a latency on it.
    """
    if trial.measures is None:
        return []
    evaluated_keys = {None, *trial.measures.converted}
    targets = dict.fromkeys([*sweep.targets, *trial.timings])
    return [target for target in targets if get_target_conversion_key(sweep, target) not in evaluated_keys]


def get_target_conversion_key(sweep: SweepRecord, target: str) -> str | None:
    """Return the target's key in `EvaluationResult.converted`, or None if its precision is fp32."""
    return get_conversion_key(get_target_runtime(sweep, target), get_target_precision(sweep, target))


def get_target_evaluation(sweep: SweepRecord, trial: TrialRecord, target: str) -> EvaluationResult | None:
    """Return `trial.measures` with `val` and `test` in the target's precision.

    They are the float32 scores if the target's file has not been evaluated.
    """
    if trial.measures is None:
        return None
    return trial.measures.select_conversion(get_target_conversion_key(sweep, target))


def get_score_precision(sweep: SweepRecord, trial: TrialRecord, target: str) -> str:
    """Return the precision of the scores that `get_target_evaluation` returns."""
    if trial.measures and get_target_conversion_key(sweep, target) not in trial.measures.converted:
        return "fp32"
    return get_target_precision(sweep, target)


def get_target_measurement(sweep: SweepRecord, trial: TrialRecord, target: str) -> LatencyMeasurement | None:
    """Return the trial's latency on `target`, unless it is that of another file than the evaluated one."""
    measurement = trial.timings.get(target)
    if measurement and trial.measures:
        float_layers = trial.measures.get_float_layers(get_target_conversion_key(sweep, target))
        if measurement.float_layers != float_layers:
            return None
    return measurement


def get_float_baseline_latency(trials: Sequence[TrialRecord], target: str) -> float | None:
    """Return the baseline's float32 latency in ms on a target with another precision, if it was measured.

    Like every latency in the results, it is rescaled to the baseline's undisturbed latency.
    """
    baseline_ms = get_baseline_latency(trials, target)
    for trial in trials:
        timing = trial.timings.get(target)
        if trial.id == BASELINE_TRIAL_ID and timing and timing.float32_median_ms and baseline_ms:
            return timing.float32_median_ms * baseline_ms / timing.base_median_ms
    return None


def describe_score_precision(sweep: SweepRecord, trials: Sequence[TrialRecord], target: str) -> str | None:
    """Return a notice if the scores on `target` are not those of its own runtime and precision."""
    key, precision = get_target_conversion_key(sweep, target), get_target_precision(sweep, target)
    evaluations = [trial.measures for trial in trials if trial.measures]
    if key is None or not evaluations:
        return None
    unscored_count = sum(target in list_unevaluated_targets(sweep, trial) for trial in trials)
    if unscored_count:
        return (
            f"{unscored_count} of {len(evaluations)} models have only float32 scores, but {target} runs "
            f"{precision}. Run `slimsweep latency` to evaluate them in {precision}."
        )
    provider = _get_target_settings(sweep, target).get("provider") or "cpu"
    is_cpu = provider.lower() in {"cpu", "cpuexecutionprovider"}
    runtimes = {
        evaluation.converted[key].runtime for evaluation in evaluations if key in evaluation.converted
    }
    if not runtimes or (is_cpu and runtimes == {get_target_runtime(sweep, target)}):
        return None
    remedy = "`slimsweep release` evaluates the file on the target itself."
    if _get_target_settings(sweep, target).get("command"):
        remedy = f"With inference_command, {remedy}"
    return (
        f"The {precision} scores on {target} come from {' and '.join(sorted(runtimes))} on a worker's CPU, "
        f"as the closest equivalent. {remedy}"
    )


def _get_target_settings(sweep: SweepRecord, target: str) -> dict[str, Any]:
    """Return no settings for a target of which the sweep has only measurements."""
    return (sweep.former_targets | sweep.settings.get("targets", {})).get(target, {})
