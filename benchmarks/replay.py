"""Trials that sleep for as long as those of a recorded sweep worked, and report similar results."""

import dataclasses
import math
import os
import random
import statistics
import sys
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import ray

from slimcore.latency import client, exclusive_lock
from slimcore.results import EpochMetrics, LatencyMeasurement
from sweeps.execution import tune_adapter
from sweeps.execution.trainable import TrialTrainable
from sweeps.pipeline import events
from sweeps.pipeline.cache import StageCacheEntry, StageManifest
from sweeps.pipeline.context import PipelineState
from sweeps.pipeline.runner import TrialPipeline
from sweeps.pipeline.stage_base import Stage, StageRun
from sweeps.pipeline.stages import BASELINE_STAGES
from sweeps.search.bisection import to_log_compression
from tracking.records import SettingValue, TrialRecord
from tracking.storage.sweep_directory import SweepDirectory

MAP_NOISE = 0.005
"""The standard deviation of a replayed trial's score."""


class Recording:
    """The trials of the sweep in `directory`, replayed `speedup` times as fast."""

    def __init__(self, directory: Path, speedup: float) -> None:
        self.sweep = SweepDirectory(directory).read_sweep()
        self.speedup = speedup
        records = SweepDirectory(directory).read_trials()
        self.trials = [trial for trial in records if trial.is_searched and trial.seconds]
        self.complete_trials = sorted(
            (trial for trial in self.trials if trial.measures and not trial.draft),
            key=lambda trial: _get_compression(trial.settings),
        )
        if not self.complete_trials or not any("sparse" in trial.seconds for trial in self.trials):
            raise SystemExit(f"{directory} needs a complete trial, and one with sparse training.")

    def get_duration_s(self, stage: str, template: TrialRecord) -> float:
        """Return the template's time in `stage`, or the median of all trials if it has none."""
        durations = [trial.seconds[stage] for trial in self.trials if stage in trial.seconds]
        return template.seconds.get(stage, statistics.median(durations)) / self.speedup

    def select_template(self, trial_id: str, settings: dict[str, SettingValue]) -> tuple[TrialRecord, float]:
        """Return the recorded trial with the nearest ratio, and the offset to add to its scores."""
        compression = _get_compression(settings)
        compressions = [_get_compression(trial.settings) for trial in self.complete_trials]
        scores = [trial.measures.val.map50_95 for trial in self.complete_trials if trial.measures]
        index = min(range(len(scores)), key=lambda index: abs(compressions[index] - compression))
        score = float(np.interp(compression, compressions, scores)) + random.Random(trial_id).gauss(
            0, MAP_NOISE
        )
        return self.complete_trials[index], score - scores[index]


class ReplayState(PipelineState):
    recording: Recording
    template: TrialRecord
    score_offset: float


class SleepingStage(Stage):
    """Sleeps through the epochs of its curve. Its file holds the model's latency ratio."""

    version = 1
    state: ReplayState

    def get_curve(self) -> tuple[EpochMetrics, ...]:
        return ()

    def get_cache_inputs(self) -> list[Any]:
        return [self.state.trial.settings]

    def run(self, entry: StageCacheEntry) -> StageRun:
        trial, curve = self.state.trial, self.get_curve()
        duration_s = self.state.recording.get_duration_s(self.name, self.state.template)
        if not curve:
            time.sleep(duration_s)
        epochs = curve[: trial.draft_epochs] if self.name == "finetune" else curve
        for epoch in epochs:
            time.sleep(duration_s / len(curve))
            yield events.EpochCompleted(
                trial_id=trial.id, stage=self.name, progress=epoch.epoch / len(epochs), epochs=(epoch,)
            )
        latency_ratio = str(1 - float(trial.settings["ratio"]))
        return entry.write_file("latency_ratio", lambda path: _write_text(path, latency_ratio))


class SleepingSparseStage(SleepingStage):
    name = "sparse"

    def is_required(self) -> bool:
        return bool(self.state.trial.settings["sparsity"])

    def get_curve(self) -> tuple[EpochMetrics, ...]:
        return max((trial.curves.get("sparse", ()) for trial in self.state.recording.trials), key=len)

    def get_cache_inputs(self) -> list[Any]:
        return [self.state.trial.settings["sparsity"], self.state.trial.settings["schedule"]]


class SleepingPruningStage(SleepingStage):
    name = "prune"

    def apply_output(self, output: StageManifest) -> events.ModelPruned:
        assert self.state.template.prune
        trial = self.state.trial
        report = self.state.template.prune.model_copy(update={"ratio_reached": trial.settings["ratio"]})
        return events.ModelPruned(trial_id=trial.id, report=report, file=None, layer_times=None)


class SleepingExportStage(SleepingStage):
    name = "export"

    def apply_output(self, output: StageManifest) -> events.ModelExported:
        return events.ModelExported(
            trial_id=self.state.trial.id, file=output.file, shape=output.file, size=self.state.template.size
        )


class SleepingFinetuneStage(SleepingStage):
    name = "finetune"

    def get_curve(self) -> tuple[EpochMetrics, ...]:
        curve = self.state.template.curves["finetune"]
        return tuple(_offset_score(epoch, self.state.score_offset) for epoch in curve)

    def get_cache_inputs(self) -> list[Any]:
        return [self.state.trial.settings, self.state.trial.draft_epochs]


class SleepingEvaluationStage(SleepingStage):
    name = "measure"

    def get_cache_inputs(self) -> list[Any]:
        return [self.state.model.file]

    def apply_output(self, output: StageManifest) -> events.TrialCompleted:
        state, recorded = self.state, self.state.template.measures
        assert recorded
        val = recorded.val.model_copy(update={"map50_95": recorded.val.map50_95 + state.score_offset})
        measures = recorded.model_copy(update={"val": val, "evaluator": state.context.evaluator})
        return events.TrialCompleted(trial_id=state.trial.id, measures=measures, weights=state.model.file)


SLEEPING_STAGES = (
    SleepingSparseStage,
    SleepingPruningStage,
    SleepingExportStage,
    SleepingFinetuneStage,
    SleepingEvaluationStage,
)


@contextmanager
def replay_trials(recording: Recording, slot_count: int, worker_directory: Path) -> Iterator[None]:
    """Replace the trials' stages and latency measurements with sleeps. The baseline's stages are real.

    The baseline waits until each of `slot_count` workers has created a file in `worker_directory`, since
    on a cluster each would start on its own cores.
    """
    worker_directory.mkdir()

    class ReplayPipeline(TrialPipeline):
        def run(self) -> Generator[events.TrialEvent, None, None]:
            trial = self._trial
            if trial.is_baseline:
                while len(list(worker_directory.iterdir())) < slot_count:
                    yield events.StageBlocked(trial_id=trial.id, stage="starting")
                yield from super().run()
                return
            state = ReplayState(self._context, trial, self._hardware)
            state.recording = recording
            state.template, state.score_offset = recording.select_template(trial.id, trial.settings)
            yield from self.run_stages((*BASELINE_STAGES, *SLEEPING_STAGES), state)

    class ReplayTrainable(TrialTrainable):
        pipeline_type = ReplayPipeline

        def setup(self, *args: Any, **kwargs: Any) -> None:
            super().setup(*args, **kwargs)
            # A worker that slept with the lock would block every other process's benchmarks, and they it.
            mock.patch.object(exclusive_lock, "acquire_training_lock", nullcontext).start()
            (worker_directory / str(os.getpid())).touch()

    def measure_latency(
        self: client.TargetClient, model: Path, baseline: Path, **_: Any
    ) -> LatencyMeasurement:
        time.sleep(client.BENCHMARK_DURATION_S / recording.speedup)
        latency_ms = 1.0 if model == baseline else float(model.read_text())
        return LatencyMeasurement(
            median_ms=latency_ms, p95_ms=latency_ms, base_median_ms=1, runs=1, **self.conditions.model_dump()
        )

    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    with (
        mock.patch.object(tune_adapter, "TrialTrainable", ReplayTrainable),
        mock.patch.object(tune_adapter, "STANDBY_TIMEOUT_S", math.inf),
        mock.patch.object(client.TargetClient, "measure_latency", measure_latency),
    ):
        yield


def _get_compression(settings: dict[str, SettingValue]) -> float:
    return to_log_compression(float(settings["ratio"]))


def _offset_score(epoch: EpochMetrics, offset: float) -> EpochMetrics:
    if "map50_95" not in epoch.values:
        return epoch
    return dataclasses.replace(epoch, values=epoch.values | {"map50_95": epoch.values["map50_95"] + offset})


def _write_text(path: Path, content: str) -> None:
    path.parent.mkdir(parents=True)
    path.write_text(content)
