"""The base classes of a stage: what the runner calls, and what every training stage shares."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Any, ClassVar

from slimcore.results import EpochMetrics
from slimcore.training.loop import TrainingRun
from slimcore.yolo.checkpoint import Checkpoint
from sweeps.pipeline.cache import StageCacheEntry, StageManifest, save_stage_checkpoint
from sweeps.pipeline.cache_keys import StageType
from sweeps.pipeline.context import PipelineState
from sweeps.pipeline.events import EpochCompleted, StageProgressed, TrialEvent

StageRun = Generator[TrialEvent, None, StageManifest]


class Stage(StageType, ABC):
    """One cached step of a trial. An instance belongs to one attempt of one trial."""

    is_repeated: ClassVar[bool] = False
    """Whether the stage runs again, with new cache inputs, until `is_required` returns False."""

    def __init__(self, state: PipelineState) -> None:
        self.state = state

    def is_required(self) -> bool:
        """Return False to skip the stage in this trial."""
        return True

    @abstractmethod
    def get_cache_inputs(self) -> list[Any]:
        """List what the output depends on, besides the sweep's inputs and the `imgsz` of `state.model`."""

    @abstractmethod
    def run(self, entry: StageCacheEntry) -> StageManifest | StageRun:
        """Compute the output and write its files into `entry`. Called only on a cache miss.

        A long stage is a generator of progress events, so that the trial can be stopped or paused.
        """

    def apply_output(self, output: StageManifest) -> TrialEvent | None:
        """Pass the output, computed or cached, to later stages. Return the event to report, if any."""
        self.state.model = output
        return None


class TrainingStage(Stage):
    """A stage that trains `state.model`, reports its curve and resumes from its last saved epoch."""

    _reported_epoch_count = 0

    @abstractmethod
    def start_training(self, model: Checkpoint, resume_file: Path) -> TrainingRun:
        """Return the training loop, which keeps its state in `resume_file`."""

    def run(self, entry: StageCacheEntry) -> StageRun:
        curve: tuple[EpochMetrics, ...] = ()
        model = self.state.load_checkpoint(self.state.model)
        with (
            entry.resume_path.open_local_copy() as resume_file,
            closing(self.start_training(model, resume_file)) as training,
        ):
            while True:
                try:
                    progress = next(training)
                except StopIteration as stop:
                    return save_stage_checkpoint(entry, stop.value, curve=curve)
                curve = progress.curve
                if progress.is_state_saved:
                    entry.resume_path.upload_from(resume_file)
                yield self.create_progress_event(curve, progress.completed_fraction)

    def apply_output(self, output: StageManifest) -> TrialEvent | None:
        self.state.model = output
        return self.create_progress_event(output.curve, 1.0)

    def create_progress_event(self, curve: tuple[EpochMetrics, ...], progress: float) -> StageProgressed:
        """Create an event with the epochs of `curve` that have not been reported yet."""
        trial_id = self.state.trial.id
        epochs = curve[self._reported_epoch_count :]
        if not epochs:
            return StageProgressed(trial_id=trial_id, stage=self.name, progress=progress)
        self._reported_epoch_count = len(curve)
        return EpochCompleted(trial_id=trial_id, stage=self.name, progress=progress, epochs=epochs)
