"""The Ray Tune trainable: a reusable worker process that advances one trial at a time."""

import dataclasses
import functools
import gc
from typing import Any

import ray
import torch
from ray import tune

from slimcore.hardware import Hardware
from sweeps.execution import data_transfer, nodes
from sweeps.execution.stepper import TrialStepper
from sweeps.pipeline.context import TrialContext, TrialSpec
from sweeps.pipeline.runner import TrialPipeline

EVENTS_KEY = "slimsweep_events"
"""In a Tune result: the step's list of `TrialEvent`."""
CORRUPTED_KEY = "slimsweep_is_process_corrupted"
"""In a Tune result: whether the next step raises, which is how Tune is made to replace a worker."""
_SPEC_KEY = "trial"


def to_tune_config(trial: TrialSpec) -> dict[str, Any]:
    """Return the trial's hyperparameters, with its other inputs under the key `trial`."""
    other_fields = trial.model_dump(mode="json", exclude={"settings"}, exclude_defaults=True)
    return {**trial.settings, _SPEC_KEY: other_fields}


def from_tune_config(config: dict[str, Any]) -> TrialSpec | None:
    """Invert `to_tune_config`. An empty config is a standby worker's, and gives None."""
    if _SPEC_KEY not in config:
        return None
    settings = {name: value for name, value in config.items() if name != _SPEC_KEY}
    return TrialSpec(settings=settings, **config[_SPEC_KEY])


class TrialTrainable(tune.Trainable):
    """Reports events and never `done`, so that the controller alone ends a trial."""

    pipeline_type = TrialPipeline
    _stepper: TrialStepper | None = None

    def setup(
        self,
        config: dict[str, Any],
        context: TrialContext,
        lock_manager: Any,
        driver_node_id: str,
        slot_count: int,
    ) -> None:
        runtime_context = ray.get_runtime_context()
        if runtime_context.get_node_id() != driver_node_id:
            read_files = functools.partial(nodes.read_files_from_node, driver_node_id)
            dataset = data_transfer.fetch_dataset_from_driver(context.dataset, read_files)
            context = dataclasses.replace(context, dataset=dataset)
        self._context = context
        self._locks = _RemoteLockClient(lock_manager)
        self._slot_count = slot_count
        resources = runtime_context.get_assigned_resources()
        # Ray has set CUDA_VISIBLE_DEVICES to this trial's GPU.
        self._hardware = Hardware.acquire("cuda" if resources.get("GPU") else "cpu", int(resources["CPU"]))
        if resources.get("GPU"):
            torch.cuda.set_per_process_memory_fraction(resources["GPU"])
        # The modules and the dataset outlive every trial, and would dominate the collection between trials.
        gc.collect()
        gc.freeze()
        self._start_trial(config)

    def reset_config(self, config: dict[str, Any]) -> bool:
        self.cleanup()
        self._start_trial(config)
        return True

    def cleanup(self) -> None:
        if self._stepper:
            self._stepper.close()
        self._stepper = None
        # Networks and their graphs are in reference cycles, and hold more memory than the collector counts.
        gc.collect()

    def step(self) -> dict[str, Any]:
        if self._stepper is None:
            return {EVENTS_KEY: [], CORRUPTED_KEY: False}
        if self._stepper.is_process_corrupted:
            raise RuntimeError("The worker is replaced after an unexpected exception in its trial.")
        events = self._stepper.run_step()
        return {EVENTS_KEY: events, CORRUPTED_KEY: self._stepper.is_process_corrupted}

    def _start_trial(self, config: dict[str, Any]) -> None:
        if trial := from_tune_config(config):
            pipeline = self.pipeline_type(self._context, trial, self._hardware, self._locks)
            device = "cpu" if self._hardware.device.type == "cpu" else "gpu"
            self._stepper = TrialStepper(
                trial.id, pipeline.run(), self._context.root, device=device, slot_count=self._slot_count
            )


class _RemoteLockClient:
    def __init__(self, lock_manager: Any) -> None:
        self._lock_manager = lock_manager

    def acquire(self, key: str, trial_id: str) -> bool:
        return ray.get(self._lock_manager.acquire.remote(key, trial_id))
