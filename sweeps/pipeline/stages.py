"""The stages of a trial, and their order."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

from slimcore import stages
from slimcore.config.stage_settings import PruningScopeSettings
from slimcore.errors import SlimError
from slimcore.export.converted_accuracy import evaluate_conversion
from slimcore.pruning.level_analysis import find_removable_levels
from slimcore.pruning.pruner import (
    PruningContext,
    PruningStep,
    apply_pruning_step,
    plan_next_step,
    remove_unused_levels,
)
from slimcore.results import EpochMetrics
from slimcore.training import batch_size
from slimcore.training.loop import TrainingRun
from slimcore.yolo.checkpoint import Checkpoint
from slimcore.yolo.export import compute_model_size, export_onnx
from sweeps.pipeline.cache import (
    BaselineAnalysis,
    StageCacheEntry,
    StageManifest,
    save_stage_checkpoint,
)
from sweeps.pipeline.context import PipelineState
from sweeps.pipeline.events import (
    BaselineAnalyzed,
    ModelExported,
    ModelPruned,
    StageProgressed,
    TrialCompleted,
)
from sweeps.pipeline.stage_base import Stage, TrainingStage


class BatchSizeStage(Stage):
    """Finds one batch size for the life of the sweep, so that its trials stay comparable."""

    name = "batch"
    version = 1

    @functools.cached_property
    def _max_batch_size(self) -> int:
        state = self.state
        model = state.load_checkpoint(state.model)
        return batch_size.find_max_batch_size(
            model, state.context.dataset, state.train_settings, state.hardware
        )

    def get_cache_inputs(self) -> list[Any]:
        return [self.state.train_settings]

    def run(self, entry: StageCacheEntry) -> StageManifest:
        return StageManifest(batch=self._max_batch_size)

    def apply_output(self, output: StageManifest) -> None:
        assert output.batch
        if self.state.trial.is_baseline and self._max_batch_size < output.batch:
            raise SlimError(
                f"This sweep's batch of {output.batch} no longer fits in a trial's GPU. "
                "Raise resources.gpus, or resume on GPUs with more memory."
            )
        state = self.state
        if state.finetune_settings.lr == batch_size.compute_default_learning_rate(state.train_settings.batch):
            lr = batch_size.compute_default_learning_rate(output.batch)
            state.finetune_settings = state.finetune_settings.model_copy(update={"lr": lr})
        state.train_settings = state.train_settings.model_copy(update={"batch": output.batch})


class BaselineTrainingStage(TrainingStage):
    """Trains the baseline, if the input model is an architecture."""

    name = "base"
    version = 1

    def is_required(self) -> bool:
        return self.state.context.from_scratch

    def get_cache_inputs(self) -> list[Any]:
        return [self.state.model.digest, self.state.context.settings.base, self.state.train_settings]

    def start_training(self, model: Checkpoint, resume_file: Path) -> TrainingRun:
        state, context = self.state, self.state.context
        return stages.train_from_scratch(
            model, context.dataset, context.settings.base, state.train_settings, state.hardware, resume_file
        )

    def create_progress_event(self, curve: tuple[EpochMetrics, ...], progress: float) -> StageProgressed:
        # Every trial passes through this stage, but the curve belongs in the baseline's record only.
        return super().create_progress_event(curve if self.state.trial.is_baseline else (), progress)


class BaselineAnalysisStage(Stage):
    """Measures the baseline's typical γ, and finds the detection levels that no class needs."""

    name = "survey"
    version = 1

    def get_cache_inputs(self) -> list[Any]:
        return [self.state.model.digest, self.state.train_settings.batch]

    def run(self, entry: StageCacheEntry) -> StageManifest:
        state, batch = self.state, self.state.train_settings.batch
        baseline = state.load_checkpoint(state.model)
        unneeded = find_removable_levels(baseline, state.context.dataset, state.hardware, batch)
        gamma = stages.compute_median_gamma(baseline.model)
        return StageManifest(survey=BaselineAnalysis(batch=batch, gamma=gamma, unneeded=unneeded))

    def apply_output(self, output: StageManifest) -> BaselineAnalyzed | None:
        assert output.survey
        self.state.analysis = output.survey
        self.state.baseline = self.state.model
        return BaselineAnalyzed(trial_id=self.state.trial.id, analysis=output.survey)


class ResizeStage(Stage):
    """Gives the baseline the trial's input shape. Every later stage takes the shape from its checkpoint."""

    name = "resize"
    version = 1

    def is_required(self) -> bool:
        return self.state.trial.imgsz not in (None, self.state.context.settings.imgsz)

    def get_cache_inputs(self) -> list[Any]:
        return [self.state.model.digest, self.state.trial.imgsz]

    def run(self, entry: StageCacheEntry) -> StageManifest:
        model = self.state.load_checkpoint(self.state.model)
        return save_stage_checkpoint(entry, model.with_input_size(self.state.trial.imgsz))


class ResizedAnalysisStage(BaselineAnalysisStage):
    """Analyzes the resized baseline, since the levels that a class needs depend on its size in pixels."""

    name = "analysis"

    def is_required(self) -> bool:
        return self.state.model != self.state.baseline and self.state.prune_settings.levels != "keep"

    def apply_output(self, output: StageManifest) -> None:
        assert output.survey
        self.state.analysis = output.survey


class SparseTrainingStage(TrainingStage):
    """Trains with the L1 penalty on γ."""

    name = "sparse"
    version = 1

    @property
    def _scope(self) -> PruningScopeSettings:
        fields = self.state.prune_settings.model_dump(include=set(PruningScopeSettings.model_fields))
        return PruningScopeSettings.parse(fields)

    def is_required(self) -> bool:
        return bool(self.state.sparse_settings.sparsity)

    def get_cache_inputs(self) -> list[Any]:
        return [self.state.model.digest, self.state.sparse_settings, self._scope, self.state.train_settings]

    def start_training(self, model: Checkpoint, resume_file: Path) -> TrainingRun:
        state = self.state
        settings = (state.sparse_settings, self._scope, state.train_settings)
        return stages.sparsify_model(model, state.context.dataset, *settings, state.hardware, resume_file)


class _PruningStage(Stage):
    """A stage that removes parts of `state.model`. The one that reaches the ratio reports `ModelPruned`."""

    def apply_output(self, output: StageManifest) -> ModelPruned | None:
        assert output.prune
        self.state.model = output
        if self._get_next_step():
            return None
        return ModelPruned(
            trial_id=self.state.trial.id,
            report=output.prune,
            file=output.file,
            layer_times=self.state.layer_times,
        )

    def _get_next_step(self) -> PruningStep | None:
        assert self.state.model.prune
        return plan_next_step(self.state.prune_settings, self.state.model.prune)

    def _get_settings_inputs(self) -> list[Any]:
        return [self.state.prune_settings, self.state.layer_times, self.state.train_settings]

    def _create_pruning_context(self) -> PruningContext:
        return PruningContext(
            dataset=self.state.context.dataset,
            removable_levels=self.state.analysis.unneeded,
            latency_model=self.state.layer_times,
            training=self.state.train_settings,
            hardware=self.state.hardware,
        )


class LevelRemovalStage(_PruningStage):
    """Removes unneeded detection levels if the trial requests that, and starts the pruning report."""

    name = "levels"
    version = 2

    def get_cache_inputs(self) -> list[Any]:
        return [self.state.model.digest, self.state.prune_settings.ratio, *self._get_settings_inputs()]

    def run(self, entry: StageCacheEntry) -> StageManifest:
        model = self.state.load_checkpoint(self.state.model)
        pruned, report = remove_unused_levels(
            model, self.state.prune_settings, self._create_pruning_context()
        )
        return save_stage_checkpoint(entry, pruned, prune=report)


class PruningStepStage(_PruningStage):
    """Applies one pruning step. Trials with different ratios share all steps but their last."""

    name = "prune"
    version = 3
    is_repeated = True

    def is_required(self) -> bool:
        return self._get_next_step() is not None

    def get_cache_inputs(self) -> list[Any]:
        model = self.state.model
        return [model.digest, model.prune, self._get_next_step(), *self._get_settings_inputs()]

    def run(self, entry: StageCacheEntry) -> StageManifest:
        state, step = self.state, self._get_next_step()
        assert step
        assert state.model.prune
        model = state.load_checkpoint(state.model)
        report = apply_pruning_step(
            model, state.model.prune, step, state.prune_settings, self._create_pruning_context()
        )
        return save_stage_checkpoint(entry, model, prune=report)


class ExportStage(Stage):
    """Exports the model for benchmarking. Latency depends on its architecture, and not on its weights."""

    name = "export"
    version = 4

    def get_cache_inputs(self) -> list[Any]:
        return [self.state.model.shape]

    def run(self, entry: StageCacheEntry) -> StageManifest:
        return write_export(entry, self.state.load_checkpoint(self.state.model))

    def apply_output(self, output: StageManifest) -> ModelExported:
        trial_id, model = self.state.trial.id, self.state.model
        return ModelExported(
            trial_id=trial_id, file=output.file, shape=model.shape, imgsz=model.imgsz, size=output.size
        )


class FinetuneStage(TrainingStage):
    """Fine-tunes the pruned model, with the baseline as its teacher."""

    name = "finetune"
    version = 2

    def get_cache_inputs(self) -> list[Any]:
        state = self.state
        return [state.model.digest, state.finetune_settings, state.train_settings, state.baseline.digest]

    def start_training(self, model: Checkpoint, resume_file: Path) -> TrainingRun:
        state = self.state
        settings = (state.finetune_settings, state.train_settings)
        teacher = state.load_checkpoint(state.baseline)
        return stages.finetune_model(
            model, state.context.dataset, *settings, state.hardware, resume_file, base=teacher
        )


class ExtensionStage(FinetuneStage):
    """Fine-tunes another trial's final model again. It reports one curve for both runs."""

    def __init__(self, state: PipelineState) -> None:
        super().__init__(state)
        self._parent_curve = state.model.curve

    def create_progress_event(self, curve: tuple[EpochMetrics, ...], progress: float) -> StageProgressed:
        offset = len(self._parent_curve)
        shifted_curve = (dataclasses.replace(point, epoch=offset + point.epoch) for point in curve)
        return super().create_progress_event((*self._parent_curve, *shifted_curve), progress)


class EvaluationStage(Stage):
    """Evaluates the final model. That completes the trial, unless a target needs a `ConversionStage`."""

    name = "measure"
    version = 4

    def get_cache_inputs(self) -> list[Any]:
        return [self.state.model.digest, self.state.context.evaluator]

    def run(self, entry: StageCacheEntry) -> StageManifest:
        state = self.state
        model = state.load_checkpoint(state.model)
        measures = stages.evaluate_model(
            model, state.context.dataset, state.hardware, state.train_settings.batch
        )
        return StageManifest(measures=measures)

    def apply_output(self, output: StageManifest) -> TrialCompleted | None:
        self.state.measures = output.measures
        return _create_completion_event(self.state)


class ConversionStage(Stage):
    """Evaluates the final model in one target's precision. It runs once for each `Target.conversion_key`."""

    name = "convert"
    version = 1
    is_repeated = True

    def is_required(self) -> bool:
        return self.state.get_unevaluated_target() is not None

    def get_cache_inputs(self) -> list[Any]:
        return [self.state.model.digest, self.state.context.evaluator, self._get_conversion_key()]

    def run(self, entry: StageCacheEntry) -> StageManifest:
        state, target = self.state, self.state.get_unevaluated_target()
        assert target
        assert state.measures
        model, float_score = state.load_checkpoint(state.model), state.measures.val.map50_95
        converted = evaluate_conversion(model, state.context.dataset, target, state.hardware, float_score)
        return StageManifest(converted=converted)

    def apply_output(self, output: StageManifest) -> TrialCompleted | None:
        measures = self.state.measures
        assert measures
        converted = measures.converted | {self._get_conversion_key(): output.converted}
        self.state.measures = measures.model_copy(update={"converted": converted})
        return _create_completion_event(self.state)

    def _get_conversion_key(self) -> str:
        target = self.state.get_unevaluated_target()
        assert target
        assert target.conversion_key
        return target.conversion_key


def _create_completion_event(state: PipelineState) -> TrialCompleted | None:
    """Return None until the model has been evaluated in every target's precision."""
    if state.get_unevaluated_target():
        return None
    return TrialCompleted(trial_id=state.trial.id, measures=state.measures, weights=state.model.file)


BASELINE_STAGES: tuple[type[Stage], ...] = (BatchSizeStage, BaselineTrainingStage, BaselineAnalysisStage)
"""Every trial starts with these. The baseline's trial computes them, and the others read the cache."""
EVALUATION_STAGES: tuple[type[Stage], ...] = (EvaluationStage, ConversionStage)
"""Every trial ends with these."""
SEARCHED_TRIAL_STAGES: tuple[type[Stage], ...] = (
    ResizeStage,
    ResizedAnalysisStage,
    SparseTrainingStage,
    LevelRemovalStage,
    PruningStepStage,
    # The export precedes fine-tuning, so that a model that is too slow is not trained.
    ExportStage,
    FinetuneStage,
    *EVALUATION_STAGES,
)
EXTENSION_STAGES: tuple[type[Stage], ...] = (ExportStage, ExtensionStage, *EVALUATION_STAGES)
"""For a trial that starts from another trial's final model."""
UNPRUNED_TRIAL_STAGES: tuple[type[Stage], ...] = (ResizeStage, ExportStage, *EVALUATION_STAGES)
"""For the baseline at each of its input shapes, and for the reference models."""


def write_export(entry: StageCacheEntry, model: Checkpoint) -> StageManifest:
    """Export `model` into `entry` as ONNX, for latency measurement."""
    manifest = entry.write_file("model.onnx", lambda path: export_onnx(model.model, path, model.imgsz))
    return manifest.model_copy(update={"size": compute_model_size(model)})
