"""The metrics of one trial on one target: how they are computed from its record, and their columns."""

import math
from collections.abc import Sequence
from typing import Any

from slimcore.image_size import ImageSize, create_image_size, get_height_width
from slimcore.latency.disturbance import is_disturbed
from slimcore.profiles import PROFILES
from slimcore.results import AccuracyMetrics, Result
from tracking.analysis.deployment import DeploymentMetrics, compute_deployment_metrics
from tracking.analysis.latency_drift import normalize_latency
from tracking.analysis.precision import (
    get_score_precision,
    get_target_evaluation,
    get_target_measurement,
    get_target_profile,
)
from tracking.records import (
    BASELINE_TRIAL_ID,
    CLASSIC_SETTINGS,
    RESIZED_TRIAL_PREFIX,
    SettingValue,
    SweepRecord,
    TrialRecord,
    TrialStatus,
)

_NESTED_FIELDS = {"settings", "elsewhere", "deployment"}


class TargetResult(Result):
    """A trial's latency on another target, and whether it is on that target's Pareto front."""

    latency_ms: float
    latency_p95_ms: float | None = None
    latency_disturbed: bool = False
    pareto: bool
    map50_95: float | None = None
    """The score in that target's precision. None if both targets share their scores."""
    map_drop: float | None = None


class ResultRow(Result):
    """The results of one trial. A metric is None if it was not measured or is not finite."""

    trial: str
    status: TrialStatus
    settings: dict[str, SettingValue]
    input_height: int | None = None
    """With `input_width`, the model's input shape. None only in a release of slimsweep 0.1.0."""
    input_width: int | None = None
    epochs: int | None = None
    """Completed fine-tuning epochs, which are fewer for a draft or a stopped trial."""
    extends: str | None = None
    """The trial whose fine-tuning this one continued. `epochs` includes that trial's."""
    ratio_reached: float | None = None
    score_precision: str = "fp32"
    """The precision of the file that has the scores from `map50` to `test_map50_95`: that of `target`."""
    map50: float | None = None
    map50_95: float | None = None
    map_drop: float | None = None
    """The baseline's float32 `map50_95` minus this trial's `map50_95`. Negative for a gain."""
    map_drop_noise: float | None = None
    """The standard error of `map_drop` over val splits of this size."""
    test_map50_95: float | None = None
    test_map_drop: float | None = None
    """As `map_drop`, on the test split."""
    test_map_drop_noise: float | None = None
    float_map50_95: float | None = None
    """The checkpoint's own val score, in float32."""
    float_map_drop: float | None = None
    params: int | None = None
    gflops: float | None = None
    latency_ms: float | None = None
    """The median latency on `target`, normalized for the machine's drift."""
    latency_p95_ms: float | None = None
    """None if the measurement was noisy."""
    latency_disturbed: bool = False
    """Whether other load disturbed the measurement, so that `latency_ms` is only an upper bound."""
    speedup: float | None = None
    target: str
    pareto: bool = False
    elsewhere: dict[str, TargetResult] = {}  # noqa: RUF012 (pydantic copies defaults)
    """The results on each other target that has a measurement, by target name."""
    weights: str | None = None
    reason: str | None = None
    profile_violation: str | None = None
    """Why the toolchain of the target's `profile` does not accept this model. It is then never selected."""
    reference: str | None = None
    deployment: DeploymentMetrics | None = None
    """Precision and recall by class, and recall by object size, at the table's confidence threshold."""

    @property
    def is_base(self) -> bool:
        return self.trial == BASELINE_TRIAL_ID

    @property
    def is_resized(self) -> bool:
        """Whether this is the unpruned model at another input shape, with no training."""
        return self.trial.startswith(RESIZED_TRIAL_PREFIX)

    @property
    def is_pruned(self) -> bool:
        return not self.is_base and not self.is_resized and not self.reference

    @property
    def imgsz(self) -> ImageSize | None:
        if self.input_height is None or self.input_width is None:
            return None
        return create_image_size(self.input_height, self.input_width)

    @property
    def label(self) -> str:
        """The trial ID, or a reference's file name. `best.pt` and `last.pt` are prefixed with their run."""
        if not self.reference:
            return self.trial
        *directories, file_name = self.reference.replace("/weights/", "/").split("/")
        if directories and file_name in {"best.pt", "last.pt"}:
            return f"{directories[-1]}/{file_name}"
        return file_name

    @property
    def is_measured(self) -> bool:
        """Whether the trial is complete and has each metric that `pick` uses."""
        metrics = (self.map50_95, self.params, self.gflops, self.latency_ms)
        return self.status == "complete" and None not in metrics

    def to_flat_dict(self) -> dict[str, Any]:
        """Return the values by the column names of `trials.csv`."""
        return self.settings | self.model_dump(exclude=_NESTED_FIELDS) | _flatten_nested_fields(self)


def build_row(
    sweep: SweepRecord,
    trial: TrialRecord,
    baseline: TrialRecord | None,
    target: str,
    baseline_ms: float | None,
    conf: float,
) -> ResultRow:
    """Compute the row of `trial` on `target`, without `pareto` and `elsewhere`, which the table sets.

    Args:
        sweep: The sweep's record.
        trial: A finished trial.
        baseline: The baseline's record, if it has finished.
        target: The target's name.
        baseline_ms: The result of `get_baseline_latency` on `target`.
        conf: The confidence threshold of `deployment`.
    """
    deployment = None
    metrics: dict[str, Any] = trial.size.model_dump() if trial.size else {}
    if trial.prune:
        metrics["ratio_reached"] = trial.prune.ratio_reached
        metrics["epochs"] = len(trial.curves.get("finetune", ()))
    if trial.measures:
        metrics["float_map50_95"] = trial.measures.val.map50_95
        if baseline and baseline.measures:
            metrics["float_map_drop"] = round(baseline.measures.val.map50_95 - metrics["float_map50_95"], 9)
    if evaluation := get_target_evaluation(sweep, trial, target):
        metrics |= {"map50": evaluation.val.map50, "map50_95": evaluation.val.map50_95}
        metrics |= {"params": evaluation.params, "gflops": evaluation.gflops}
        deployment = compute_deployment_metrics(evaluation.val, conf, sweep.objects)
        reference = baseline.measures if baseline else None
        metrics |= _compute_drop("map_drop", evaluation.val, reference.val if reference else None)
        # A leaked test split is removed from `images`, but older records still have its scores.
        if evaluation.test and "test" in sweep.images:
            metrics["test_map50_95"] = evaluation.test.map50_95
            metrics |= _compute_drop("test_map_drop", evaluation.test, reference.test if reference else None)
    if measurement := get_target_measurement(sweep, trial, target):
        metrics |= normalize_latency(measurement, baseline_ms)
        # The baseline's latency is taken from its undisturbed runs with other models.
        metrics["latency_disturbed"] = trial is not baseline and is_disturbed(measurement, baseline_ms)
    metrics["input_height"], metrics["input_width"] = get_height_width(sweep.get_trial_imgsz(trial))
    return ResultRow(
        trial=trial.id,
        status=trial.status,
        settings=trial.settings,
        score_precision=get_score_precision(sweep, trial, target),
        target=target,
        weights=trial.weights,
        extends=trial.extends,
        reason=trial.reason,
        profile_violation=PROFILES[get_target_profile(sweep, target)].describe_violation(trial.prune),
        reference=trial.reference,
        deployment=deployment,
        **{name: value for name, value in metrics.items() if math.isfinite(value)},
    )


def _compute_drop(name: str, accuracy: AccuracyMetrics, baseline: AccuracyMetrics | None) -> dict[str, float]:
    """Return the drop from `baseline` under the key `name`, and its standard error if that is known."""
    if baseline is None:
        return {}
    # Rounded so that a drop from 0.80 to 0.79 is within a limit of 0.01.
    metrics = {name: round(baseline.map50_95 - accuracy.map50_95, 9)}
    standard_error = accuracy.compute_difference_standard_error(baseline)
    if accuracy is not baseline and standard_error is not None:
        metrics[f"{name}_noise"] = standard_error
    return metrics


def list_setting_names(rows: Sequence[ResultRow]) -> list[str]:
    """Return `CLASSIC_SETTINGS`, which are always columns, and then every other setting in `rows`."""
    names = (name for row in rows for name in row.settings)
    return list(dict.fromkeys([*CLASSIC_SETTINGS, *names]))


def list_columns(rows: Sequence[ResultRow], setting_names: Sequence[str]) -> list[str]:
    """Return the column names for `ResultRow.to_flat_dict` of `rows`, in the order of `trials.csv`."""
    columns: list[str] = []
    for name in ResultRow.model_fields:
        if name == "settings":
            columns += setting_names
        elif name not in _NESTED_FIELDS:
            columns.append(name)
    unique_columns = dict.fromkeys(columns)
    for row in rows:
        unique_columns |= _flatten_nested_fields(row)
    return list(unique_columns)


def _flatten_nested_fields(row: ResultRow) -> dict[str, Any]:
    cells = {}
    for target, result in row.elsewhere.items():
        for name, value in result:
            if value is not None:
                cells[f"{name}[{target}]"] = value
    if row.deployment:
        cells |= row.deployment.to_flat_dict()
    return cells
