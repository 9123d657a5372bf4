"""The events that a worker sends to the controller while it runs a trial."""

from dataclasses import dataclass

from slimcore.image_size import ImageSize
from slimcore.results import EpochMetrics, EvaluationResult, LayerLatencyModel, ModelSize, PruneReport
from sweeps.pipeline.cache import BaselineAnalysis


@dataclass(frozen=True, kw_only=True)
class TrialEvent:
    """The base class of all events."""

    trial_id: str


@dataclass(frozen=True, kw_only=True)
class StageStarted(TrialEvent):
    """The trial holds the lock of a stage that is not cached, and is about to run it."""

    stage: str


@dataclass(frozen=True, kw_only=True)
class StageBlocked(TrialEvent):
    """Another trial holds the lock of a stage that is not cached."""

    stage: str


@dataclass(frozen=True, kw_only=True)
class StageProgressed(TrialEvent):
    """A training stage has advanced."""

    stage: str
    progress: float
    """The completed fraction of the stage's optimizer steps."""


@dataclass(frozen=True, kw_only=True)
class EpochCompleted(StageProgressed):
    """A training stage's curve has grown."""

    epochs: tuple[EpochMetrics, ...]
    """The new points. There are several if they come from a checkpoint or from the cache."""


@dataclass(frozen=True, kw_only=True)
class BaselineAnalyzed(TrialEvent):
    """The baseline's analysis is available, so the search space can be scaled to it."""

    analysis: BaselineAnalysis


@dataclass(frozen=True, kw_only=True)
class SettingsResolved(TrialEvent):
    """The trial's settings have been merged with the sweep's, and resolved for the worker's hardware."""

    effective_settings: dict[str, object]


@dataclass(frozen=True, kw_only=True)
class ModelPruned(TrialEvent):
    """The last pruning step has finished."""

    report: PruneReport
    file: str | None
    layer_times: LayerLatencyModel | None


@dataclass(frozen=True, kw_only=True)
class ModelExported(TrialEvent):
    """The model can be benchmarked. The worker does nothing more until the controller has decided."""

    file: str | None
    shape: str | None
    size: ModelSize | None
    imgsz: ImageSize | None = None
    """None means the sweep's."""


@dataclass(frozen=True, kw_only=True)
class TrialCompleted(TrialEvent):
    """The final model has been evaluated."""

    measures: EvaluationResult | None
    weights: str | None


@dataclass(frozen=True, kw_only=True)
class TrialFailed(TrialEvent):
    """A stage raised an exception."""

    reason: str
    traceback: str = ""
    is_fatal: bool = False
    """The cause is the storage or the node's installation, so later trials would fail too."""


@dataclass(frozen=True, kw_only=True)
class DurationsMeasured(TrialEvent):
    """The total seconds that this attempt has spent in each stage, excluding any wait."""

    seconds: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class WarningLogged(TrialEvent):
    """A warning was logged in the worker's process."""

    message: str
