"""Trial records: the source of truth from which the study, MLflow, the CSV and the report are rebuilt."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Any, Literal

from pydantic import Field

from slimcore.config.stage_settings import SparseSettings
from slimcore.errors import SlimError
from slimcore.image_size import ImageSize, get_height_width
from slimcore.results import (
    EpochMetrics,
    EvaluationResult,
    ExampleImage,
    LatencyMeasurement,
    LayerLatencyModel,
    ModelSize,
    PruneReport,
    Result,
    Task,
)
from tracking.limits import Limits

FORMAT_VERSION = 1
BASELINE_TRIAL_ID = "base"
CHECKPOINT_TRIAL_ID = "checkpoint"
"""The id of a single checkpoint that is released without a sweep."""
RESIZED_TRIAL_PREFIX = "base-"
"""Followed by `HEIGHTxWIDTH`, it is the id of the unpruned model at another input shape."""

TrialStatus = Literal["running", "complete", "stopped", "failed"]
Objective = Literal["map50_95", "latency_ms", "params", "gflops"]
SettingValue = bool | int | float | str
CLASSIC_SETTINGS = ("sparsity", "schedule", "ratio", "align")


class StopReason(StrEnum):
    """Why a trial has the status `stopped`."""

    LIMIT_EXCEEDED = "limit_exceeded"
    """The pruned model's size or latency exceeds a limit."""
    NO_SPEEDUP = "no_speedup"
    """The pruned model is no faster than the baseline on any target."""
    DOMINATED = "dominated"
    """At a rung, at least half of the trials had a better Pareto rank."""
    REFERENCE_REMOVED = "reference_removed"
    """An interrupted reference model is no longer in the settings."""


def _migrate_stop_reason(fields: dict[str, Any]) -> StopReason | None:
    """Derive the enum from the message, which is all that slimsweep 0.1.0 stored."""
    if fields.get("status") != "stopped":
        return None
    message = fields.get("reason") or ""
    if message.startswith("its cut is no faster"):
        return StopReason.NO_SPEEDUP
    if message.startswith("its cut"):
        return StopReason.LIMIT_EXCEEDED
    return StopReason.REFERENCE_REMOVED if fields.get("reference") else StopReason.DOMINATED


class TrialRecord(Result):
    """One trial, the unpruned model at its own or another input shape, or a reference."""

    id: str
    """`base`, `base-160x256`, `t001`, `t002`, ..., or for a reference `ref-` and the start of its hash."""
    status: TrialStatus
    settings: dict[str, SettingValue] = Field(default_factory=dict)
    """`sparsity`, `schedule`, `ratio`, `align`, `criterion`, `mode`, `levels`, and any other searched."""
    reference: str | None = None
    """For a checkpoint that is only compared with the trials, its absolute path."""
    draft: int | None = None
    """For a draft, its fine-tune epochs, which are fewer than the sweep's."""
    extends: str | None = None
    """The id of the trial whose fine-tuning it continues. Its curve starts with that trial's epochs."""
    reason: str | None = None
    """Why it failed or was stopped, as a message for users."""
    stop_reason: StopReason | None = Field(default_factory=_migrate_stop_reason)
    started: float
    """Seconds since the epoch."""
    ended: float | None = None
    seconds: dict[str, float] = Field(default_factory=dict)
    """The time that its worker spent in each stage, excluding any wait."""
    curves: dict[str, tuple[EpochMetrics, ...]] = Field(default_factory=dict)
    """By stage: `base`, `sparse`, `finetune`. They grow while the trial runs."""
    prune: PruneReport | None = None
    layer_times: LayerLatencyModel | None = None
    """The latency model that it was pruned by. It keeps this one if it is interrupted."""
    effective_settings: dict[str, Any] = Field(default_factory=dict)
    """The resolved `sparse`, `prune`, `finetune` and `train` settings that it ran with, and its `device`."""
    size: ModelSize | None = None
    """Known once the model has been exported."""
    measures: EvaluationResult | None = None
    timings: dict[str, LatencyMeasurement] = Field(default_factory=dict)
    """By target. A measurement can arrive before or after the trial completes."""
    weights: str | None = None
    """The final checkpoint, relative to the sweep's directory."""
    pruned: str | None = None
    """The model before fine-tuning. It is deleted when the trial ends, unless `keep_intermediates` is on."""
    onnx: str | None = None
    """An export of the same shape, for latency measurement only: its weights predate fine-tuning."""
    shape: str | None = None
    """A digest of the network's layers and their sizes, which with `imgsz` determines its latency."""
    imgsz: ImageSize | None = None
    """The model's input shape. None means the sweep's."""

    @property
    def is_resized(self) -> bool:
        """Whether this is the unpruned model at another input shape, with no training."""
        return self.id.startswith(RESIZED_TRIAL_PREFIX)

    @property
    def is_searched(self) -> bool:
        """Whether this is a pruned model, which counts against `trials`."""
        return self.id != BASELINE_TRIAL_ID and not self.is_resized and not self.reference


class PriorTrial(Result):
    """A complete trial of an earlier sweep. It guides the search, and is never reported as a result."""

    id: str
    settings: dict[str, SettingValue]
    imgsz: ImageSize
    draft_epochs: int | None
    ratio_reached: float | None
    map_drop: float
    """From that sweep's baseline, as is `speedup`."""
    speedup: float
    params: int
    gflops: float


class WarmStart(Result):
    """What a sweep keeps of the one that `warm_start` names, so that it can resume without it."""

    source: str
    """The earlier sweep's directory."""
    task: Task
    best_trial: str
    """The id of the trial whose settings are tried first."""
    trials: tuple[PriorTrial, ...]
    batch: int | None = None
    """That sweep's `train.batch`, on which its sparsity coefficients depend."""


class SweepRecord(Result):
    """What all trials of a sweep have in common."""

    format: int = FORMAT_VERSION
    id: str
    """Random, and fixed for the life of the directory."""
    name: str
    created: float
    task: Task
    class_names: tuple[str, ...]
    imgsz: ImageSize
    model: str
    """As the user gave it, made absolute."""
    model_digest: str
    data: str
    data_digest: str
    images: dict[str, int]
    """By split."""
    objects: dict[str, int] = Field(default_factory=dict)
    """In val, by class."""
    trials: int | None
    """The requested trial count. None is as many as fit in the time limit."""
    objectives: tuple[Objective, ...]
    targets: tuple[str, ...]
    """The first is the objective. `host CPU` unless the user named one."""
    former_targets: dict[str, Any] = Field(default_factory=dict)
    """The settings of the targets that the last run omitted. They are used only when they are named."""
    tracking_uri: str | None = None
    """Without its password. None means the sweep's default database."""
    is_tracking_uri_from_environment: bool = False
    """Whether `tracking_uri` is the value of `MLFLOW_TRACKING_URI`, and not of the setting."""
    is_tracking_uri_exact: bool = False
    """False in a sweep stored by version 0.1.0, which truncated `tracking_uri` at an `@` in its path."""
    experiment: str
    settings: dict[str, Any]
    """The resolved sweep file, without passwords."""
    versions: dict[str, str]
    """The package versions of the first run."""
    later_versions: tuple[dict[str, str], ...] = ()
    """Those of each later run that differed from the run before it."""
    evaluator: str | None = None
    """The evaluator version of the latest run. None if slimsweep 0.1.0 made that run."""
    examples: tuple[ExampleImage, ...] = ()
    dataset_warnings: tuple[str, ...] = ()
    """What reading the dataset reported, such as classes absent from val."""
    is_finished: bool | None = None
    """Whether the latest run ended without an error or an interrupt. None if 0.1.0 made that run."""
    split_digests: dict[str, str] = Field(default_factory=dict)
    """The digests of `val` and `test`. Empty if slimsweep 0.1.0 made the latest run."""
    checkpoint: str | None = None
    """Set in the temporary sweep through which a single checkpoint is released: that checkpoint's path."""
    recorded_score: float | None = None
    """The val score that the checkpoint recorded in training."""
    trained_imgsz: ImageSize | None = None
    """The input size that the checkpoint was trained at."""
    warm_start: WarmStart | None = None

    def get_trial_imgsz(self, trial: TrialRecord) -> ImageSize:
        """Return the input shape at which `trial` is scored, benchmarked and released."""
        return trial.imgsz or self.imgsz

    def get_target_settings(self, name: str | None) -> dict[str, Any]:
        """Return the settings of the current targets by name, and of `name` too if it is a former target."""
        targets = dict(self.settings["targets"])
        if name in self.former_targets:
            targets[name] = self.former_targets[name]
        return targets

    @property
    def registered_model(self) -> str | None:
        return self.settings.get("tracking", {}).get("registered_model")

    @property
    def limits(self) -> Limits:
        return Limits.parse(self.settings.get("limits", {}))


def require_single_evaluator(trials: Iterable[TrialRecord]) -> None:
    """Raise `SlimError` if the trials' scores are not comparable, as after an interrupted re-evaluation."""
    evaluators = {trial.measures.evaluator or "slimsweep 0.1.0" for trial in trials if trial.measures}
    if len(evaluators) > 1:
        raise SlimError(
            f"This sweep's scores come from different evaluators ({'; '.join(sorted(evaluators))}), so they "
            "cannot be compared. Resume it with `slimsweep run`, which evaluates them again."
        )


def format_imgsz_setting(imgsz: ImageSize) -> str:
    """Return `HEIGHTxWIDTH`, the value of `imgsz` in a trial's settings. `parse_image_size` inverts it."""
    height, width = get_height_width(imgsz)
    return f"{height}x{width}"


def drop_inactive_params(settings: dict[str, SettingValue]) -> dict[str, SettingValue]:
    """Drop the sparse-training settings if `sparsity` is 0, and a threshold's if the criterion has none."""
    inactive_names = {"rounding", "layer_threshold"} if settings.get("criterion") == "fisher" else set()
    if not settings.get("sparsity"):
        inactive_names |= SparseSettings.model_fields.keys() - {"sparsity"}
    return {name: value for name, value in settings.items() if name not in inactive_names}
