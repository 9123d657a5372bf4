"""Runs one trial's stages through the stage cache, as a generator of events. It does not import Ray."""

import socket
from collections.abc import Generator, Iterable

from slimcore.errors import SlimError
from slimcore.hardware import Hardware
from slimcore.yolo.evaluator import get_evaluator_version
from sweeps.pipeline.cache import StageCacheEntry, StageManifest, list_shape_inputs
from sweeps.pipeline.context import PipelineState, TrialContext, TrialSpec
from sweeps.pipeline.events import SettingsResolved, StageBlocked, StageStarted, TrialEvent
from sweeps.pipeline.locks import StageLockClient
from sweeps.pipeline.stage_base import Stage, StageRun
from sweeps.pipeline.stages import (
    BASELINE_STAGES,
    EXTENSION_STAGES,
    SEARCHED_TRIAL_STAGES,
    UNPRUNED_TRIAL_STAGES,
)
from tracking.storage.integrity import read_manifest_fields


class EvaluatorMismatchError(SlimError):
    """A worker would compute scores that are not comparable with the driver's."""


class TrialPipeline:
    """One attempt of one trial.

    Args:
        context: The inputs that all trials share.
        trial: This trial's inputs.
        hardware: The worker's device and cores.
        locks: Decides which trial computes a stage that several need.
    """

    def __init__(
        self, context: TrialContext, trial: TrialSpec, hardware: Hardware, locks: StageLockClient
    ) -> None:
        self._context = context
        self._trial = trial
        self._hardware = hardware
        self._locks = locks

    def run(self) -> Generator[TrialEvent]:
        """Run the trial. The last event is `TrialCompleted`, unless a stage raises an exception."""
        self._check_evaluator_version()
        state = PipelineState(self._context, self._trial, self._hardware)
        yield from self.run_stages(BASELINE_STAGES, state)
        if self._trial.is_searched:
            yield SettingsResolved(trial_id=self._trial.id, effective_settings=state.get_effective_settings())
            if parent_weights := self._trial.parent_weights:
                state.model = StageManifest(**read_manifest_fields(self._context.root, parent_weights))
            yield from self.run_stages(EXTENSION_STAGES if parent_weights else SEARCHED_TRIAL_STAGES, state)
        else:
            state.model = self._context.references.get(self._trial.id, state.baseline)
            yield from self.run_stages(UNPRUNED_TRIAL_STAGES, state)

    def run_stages(self, stage_types: Iterable[type[Stage]], state: PipelineState) -> Generator[TrialEvent]:
        """Run the required stages in order. Each reads and updates `state`."""
        for stage_type in stage_types:
            stage = stage_type(state)
            while stage.is_required():
                output = yield from self._get_or_run_stage(stage)
                if event := stage.apply_output(output):
                    yield event
                if not stage.is_repeated:
                    break

    def _get_or_run_stage(self, stage: Stage) -> StageRun:
        """Return the stage's output: from the cache, from the trial that holds its lock, or computed here."""
        context, trial_id = self._context, self._trial.id
        shape_inputs = list_shape_inputs(stage.state.model.imgsz, context.settings.imgsz)
        inputs = [context.input_key, context.dataset.digest, *stage.get_cache_inputs(), *shape_inputs]
        entry = StageCacheEntry.from_inputs(context.root, type(stage), *inputs)
        while True:
            # The lock comes first, because requesting it also protects a cached entry from deletion.
            has_lock = self._locks.acquire(entry.key, trial_id)
            if cached_output := entry.read_manifest():
                return cached_output
            if has_lock:
                break
            yield StageBlocked(trial_id=trial_id, stage=stage.name)
        yield StageStarted(trial_id=trial_id, stage=stage.name)
        output = stage.run(entry)
        if not isinstance(output, StageManifest):
            output = yield from output
        return entry.write_manifest(output)

    def _check_evaluator_version(self) -> None:
        evaluator = get_evaluator_version()
        if evaluator != self._context.evaluator:
            raise EvaluatorMismatchError(
                f"The node {socket.gethostname()} has the evaluator '{evaluator}', but the driver has "
                f"'{self._context.evaluator}'. Install the driver's slimsweep and Ultralytics on every node."
            )
