"""The inputs of a trial's pipeline, and the state that its stages pass on."""

from dataclasses import dataclass
from typing import Any, Self

from slimcore.config.stage_settings import FinetuneSettings
from slimcore.data.dataset import Dataset
from slimcore.hardware import Hardware
from slimcore.image_size import ImageSize
from slimcore.latency.target import Target
from slimcore.results import EvaluationResult, LayerLatencyModel, Result
from slimcore.yolo.checkpoint import Checkpoint
from sweeps.config.schema import SweepSettings
from sweeps.pipeline.cache import BaselineAnalysis, StageManifest, load_stored_checkpoint
from tracking.records import BASELINE_TRIAL_ID, RESIZED_TRIAL_PREFIX, SettingValue, TrialRecord
from tracking.storage.path import StoragePath


@dataclass(frozen=True, kw_only=True)
class TrialContext:
    """The inputs that all trials of a sweep share. It holds no password."""

    settings: SweepSettings
    dataset: Dataset
    root: StoragePath
    input_model: StageManifest
    """The user's model in the stage cache."""
    references: dict[str, StageManifest]
    """The reference models in the stage cache, by trial id."""
    input_key: str
    """The cache key of `input_model`. It covers the input size, and settings that the weights do not."""
    from_scratch: bool
    layer_times: LayerLatencyModel | None
    """The first target's latency model, if `prune.measure` is `latency`."""
    evaluator: str
    """The driver's evaluator version, which every worker must have too."""


class TrialSpec(Result):
    """The inputs of one trial."""

    id: str
    settings: dict[str, SettingValue] = {}  # noqa: RUF012 (pydantic copies defaults)
    """The hyperparameters."""
    is_reference: bool = False
    imgsz: ImageSize | None = None
    """The input shape that the baseline is changed to. None keeps the sweep's."""
    draft_epochs: int | None = None
    """Replaces `finetune.epochs` in a low-fidelity trial."""
    parent_weights: str | None = None
    """The final checkpoint of the trial that this one extends."""
    measure: str | None = None
    """If set, this and `layer_times` replace the sweep's cost model."""
    layer_times: LayerLatencyModel | None = None

    @classmethod
    def from_record(cls, record: TrialRecord, parent: TrialRecord | None = None) -> Self:
        """Create the spec of an attempt that starts with `record`, and extends `parent` if one is given."""
        cost_model: dict[str, Any] = {}
        # A pruned trial keeps its cost model, and so its cached stages, if the first target changes.
        if record.prune and (record.layer_times or record.prune.measure != "latency"):
            cost_model = {"measure": record.prune.measure, "layer_times": record.layer_times}
        return cls(
            id=record.id,
            settings=record.settings,
            is_reference=bool(record.reference),
            imgsz=record.imgsz,
            draft_epochs=record.draft,
            parent_weights=parent.weights if parent else None,
            **cost_model,
        )

    @property
    def is_baseline(self) -> bool:
        return self.id == BASELINE_TRIAL_ID

    @property
    def is_searched(self) -> bool:
        return not (self.is_baseline or self.is_reference or self.id.startswith(RESIZED_TRIAL_PREFIX))


class PipelineState:
    """One trial's settings, and the outputs of the stages that it has passed.

    Attributes:
        model: The model that the next stage starts from.
        baseline: The unpruned model. As the teacher in fine-tuning, it receives the student's batches.
        train_settings: The sweep's, with the batch size that fits once that is known.
        measures: The final model's scores. None before `EvaluationStage`.
    """

    analysis: BaselineAnalysis
    """Set by `BaselineAnalysisStage`, and replaced by `ResizedAnalysisStage`."""

    def __init__(self, context: TrialContext, trial: TrialSpec, hardware: Hardware) -> None:
        self.context = context
        self.trial = trial
        self.hardware = hardware
        self.model = context.input_model
        self.baseline = context.input_model
        self.measures: EvaluationResult | None = None
        self.train_settings = context.settings.train
        self.sparse_settings, self.prune_settings = context.settings.resolve_trial_settings(trial.settings)
        self.layer_times = context.layer_times
        if trial.measure:
            self.prune_settings = self.prune_settings.model_copy(update={"measure": trial.measure})
            self.layer_times = trial.layer_times
        self.finetune_settings: FinetuneSettings = context.settings.finetune
        if trial.draft_epochs:
            self.finetune_settings = self.finetune_settings.model_copy(update={"epochs": trial.draft_epochs})

    def load_checkpoint(self, manifest: StageManifest) -> Checkpoint:
        """Verify and load the checkpoint that `manifest` describes."""
        assert manifest.file
        return load_stored_checkpoint(
            self.context.root, manifest.file, trust=self.context.settings.trust_model
        )

    def get_unevaluated_target(self) -> Target | None:
        """Return the first target in whose precision `measures` has no scores yet."""
        assert self.measures
        for target in self.context.settings.targets.values():
            if target.conversion_key and target.conversion_key not in self.measures.converted:
                return target
        return None

    def get_effective_settings(self) -> dict[str, Any]:
        """Return the value of `TrialRecord.effective_settings`."""
        precision = str(self.hardware.select_dtype(self.train_settings.precision)).removeprefix("torch.")
        return {
            "sparse": self.sparse_settings.model_dump(mode="json"),
            "prune": self.prune_settings.model_dump(mode="json"),
            "finetune": self.finetune_settings.model_dump(mode="json"),
            "train": self.train_settings.model_dump(mode="json") | {"precision": precision},
            "device": self.hardware.device.type,
        }
