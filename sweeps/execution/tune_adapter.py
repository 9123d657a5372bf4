"""Connects `TrialController` to Ray Tune, which places the trials on workers and steps them."""

import dataclasses
import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from sweeps.config.schema import SweepSettings
from sweeps.execution import cluster, nodes, ray_compat
from sweeps.execution.controller import Decision, TrialController
from sweeps.execution.overrides import override_environment
from sweeps.execution.trainable import (
    CORRUPTED_KEY,
    EVENTS_KEY,
    TrialTrainable,
    from_tune_config,
    to_tune_config,
)
from sweeps.pipeline.context import TrialContext, TrialSpec
from sweeps.pipeline.locks import StageLockManager
from sweeps.pipeline.stages import LevelRemovalStage, PruningStepStage, SparseTrainingStage
from sweeps.planning.resources import TrialResources
from tracking.storage.lease import bind_to_lease, raise_if_lease_lost
from tracking.storage.path import StoragePath

logger = logging.getLogger(__name__)

STANDBY_TIMEOUT_S = 30.0
"""Workers start while the baseline runs, so that they are warm. A baseline that takes longer than this is not
worth holding hardware for, and may be waiting for that hardware."""
PLACEMENT_NOTICE_DELAY_S = 10.0
"""A trial that has no worker after this long is logged as waiting."""
WORKER_START_TIMEOUT_S = 120.0
"""A trial that has no worker after this long takes the next free one, since its own may never start."""
_IDLE_SLEEP_S = 0.02
_ENVIRONMENT_OVERRIDES = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",
    "RAY_AIR_NEW_OUTPUT": "0",
}


def run_trials(
    controller: TrialController,
    context: TrialContext,
    resources: TrialResources,
    callbacks: Sequence[tune.Callback] = (),
) -> None:
    """Run the controller's trials until it has no more, or stops the sweep.

    Args:
        controller: Decides which trials run.
        context: Sent to each worker once.
        resources: What one trial takes, and how many run concurrently.
        callbacks: The user's own Tune callbacks.
    """
    context = dataclasses.replace(context, root=bind_to_lease(context.root))
    with (
        cluster.connect_cluster(None) as scratch_directory,
        override_environment(_ENVIRONMENT_OVERRIDES),
        ray_compat.adjust_tune(),
    ):
        node_id = ray.get_runtime_context().get_node_id()
        create_actor = ray.remote(
            num_cpus=0,
            max_restarts=8,
            max_task_retries=8,
            scheduling_strategy=nodes.create_node_affinity(node_id),
        )
        lock_manager = create_actor(StageLockManager).remote(
            context.root, _list_intermediate_stages(context.settings)
        )
        adapter = TuneAdapter(controller, lock_manager)
        trainable = tune.with_parameters(
            TrialTrainable,
            context=context,
            lock_manager=lock_manager,
            driver_node_id=node_id,
            slot_count=resources.slots,
        )
        tune.run(
            trainable,
            name="sweep",
            search_alg=_Searcher(adapter),
            scheduler=_Scheduler(adapter),
            stop=_Stopper(controller, context.root),
            callbacks=[adapter, *callbacks],
            num_samples=-1,
            max_concurrent_trials=resources.slots,
            resources_per_trial={"cpu": resources.cpus, "gpu": resources.gpus},
            reuse_actors=True,
            raise_on_failed_trial=False,
            storage_path=str(scratch_directory / "tune"),
            trial_name_creator=_get_trial_name,
            trial_dirname_creator=lambda trial: trial.trial_id,
            verbose=0,
        )
        adapter.wait_for_cleanup()


def _get_trial_name(tune_trial: Any) -> str:
    spec = from_tune_config(tune_trial.config)
    return spec.id if spec else "standby"


def _list_intermediate_stages(settings: SweepSettings) -> list[str]:
    if settings.keep_intermediates:
        return []
    names = [LevelRemovalStage.name, PruningStepStage.name]
    # Sparse models on a grid are kept, since later trials share them, also in a resumed sweep.
    if isinstance(settings.get_search_dimensions()["sparsity"], dict):
        names.append(SparseTrainingStage.name)
    return names


@dataclasses.dataclass
class _Slot:
    """A Tune trial that has not ended."""

    spec: TrialSpec | None
    """None for a standby worker."""
    created_at: float = dataclasses.field(default_factory=time.monotonic)
    is_wait_logged: bool = False
    tune_trial: Any = None
    is_suspended: bool = False
    """Whether Tune has been told not to schedule its next step."""


class TuneAdapter(tune.Callback):
    """Translates Tune's calls into the controller's, and its decisions into Tune's. It decides nothing.

    Args:
        controller: The sweep's controller.
        lock_manager: The handle of the `StageLockManager` actor.
    """

    def __init__(self, controller: TrialController, lock_manager: Any) -> None:
        self._controller = controller
        self._lock_manager = lock_manager
        self._standby_deadline = time.monotonic() + STANDBY_TIMEOUT_S
        self._slots: dict[str, _Slot] = {}
        """By Tune's trial id."""
        self._deferred_cleanup_ids: list[str] = []
        self._idle_reason: str | None = None

    def suggest_config(self, tune_id: str) -> dict[str, Any] | str | None:
        """Implement `Searcher.suggest`, which Tune calls while a slot is free."""
        spec = self._controller.create_next_trial()
        if spec:
            self._standby_deadline = time.monotonic() + STANDBY_TIMEOUT_S
        # Until the last trial has ended, its worker may die and leave it to be run again.
        if not spec and not self._slots and not self._controller.has_pending_trials():
            return Searcher.FINISHED
        self._log_idle_reason(None if spec else self._controller.describe_idle_reason())
        if not spec and not self._should_keep_standby_workers():
            return None
        self._slots[tune_id] = _Slot(spec)
        return to_tune_config(spec) if spec else {}

    def register_trial(self, tune_trial: Any) -> None:
        self._slots[tune_trial.trial_id].tune_trial = tune_trial

    def handle_result(self, tune_trial: Any, result: dict[str, Any]) -> str:
        """Pass a step's events to the controller, and return a decision of `TrialScheduler`."""
        slot = self._slots[tune_trial.trial_id]
        decision = Decision.WAIT if self._should_keep_standby_workers() else Decision.STOP
        for event in result[EVENTS_KEY]:
            decision = self._controller.handle_event(event)
        if decision is Decision.CONTINUE or result[CORRUPTED_KEY]:
            return FIFOScheduler.CONTINUE
        if decision is Decision.STOP:
            return FIFOScheduler.STOP
        slot.is_suspended = True
        return FIFOScheduler.NOOP

    def resume_released_trials(self, tune_controller: Any) -> None:
        """Schedule the next step of each suspended trial that has nothing left to wait for."""
        released_ids = self._controller.release_waiting_trials()
        for slot in self._slots.values():
            if not slot.is_suspended:
                continue
            is_released = (
                slot.spec.id in released_ids if slot.spec else not self._should_keep_standby_workers()
            )
            if is_released:
                slot.is_suspended = False
                ray_compat.schedule_next_step(tune_controller, slot.tune_trial)
        # With no step to wait for, Tune's loop would spin and disturb the latency measurement.
        if self._slots and all(slot.is_suspended for slot in self._slots.values()):
            time.sleep(_IDLE_SLEEP_S)

    def select_pending_trial(self) -> Any:
        """Return the Tune trial that gets the next free worker, or None if every trial has one.

        That is the newest, because Tune would discard the worker that is starting for an older one. While
        trials end faster than a worker starts, the sweep would then never regain a slot that it has lost.
        """
        slots = [slot for slot in self._slots.values() if slot.tune_trial.status == slot.tune_trial.PENDING]
        for slot in slots:
            if slot.spec is None:
                continue
            waiting_s = time.monotonic() - slot.created_at
            if waiting_s > PLACEMENT_NOTICE_DELAY_S and not slot.is_wait_logged:
                slot.is_wait_logged = True
                logger.info("%s is waiting for Ray to start a worker with its resources.", slot.spec.id)
            if slot.spec.is_baseline or waiting_s > WORKER_START_TIMEOUT_S:
                return slot.tune_trial
        return slots[-1].tune_trial if slots else None

    def on_trial_result(self, *, trial: Any, result: dict[str, Any], **_: Any) -> None:
        """Replace the events, which Tune would keep for every trial, with the trial's metrics."""
        del result[EVENTS_KEY], result[CORRUPTED_KEY]
        if spec := self._slots[trial.trial_id].spec:
            result.update(self._controller.get_metrics(spec.id))

    def on_trial_complete(self, *, trial: Any, **_: Any) -> None:
        # Tune can report the end of one trial twice.
        if slot := self._slots.pop(trial.trial_id, None):
            self._release_locks(slot)

    def on_trial_error(self, *, trial: Any, **_: Any) -> None:
        slot = self._slots.get(trial.trial_id)
        if slot and slot.spec:
            error_text = Path(trial.error_file).read_text().strip() if trial.error_file else ""
            logger.error("The worker of %s exited:\n%s", slot.spec.id, error_text)
            self._controller.handle_worker_failure(slot.spec.id, _describe_worker_failure(error_text))
        self.on_trial_complete(trial=trial)

    def on_trial_recover(self, *, trial: Any, **_: Any) -> None:
        """Tune itself restarts a trial whose node was preempted."""
        self._release_locks(self._slots[trial.trial_id])

    def wait_for_cleanup(self) -> None:
        """Wait until the unused intermediate stages are deleted. The actor handles calls in order."""
        if self._controller.error:
            return
        for trial_id in self._deferred_cleanup_ids:
            self._lock_manager.release.remote(trial_id, delete_unused=True)
        ray.get(self._lock_manager.wait_for_cleanup.remote())

    def _release_locks(self, slot: _Slot) -> None:
        # After an error, the stored record may lack the status that the controller has in memory.
        if slot.spec is None or self._controller.error:
            return
        status = self._controller.get_record(slot.spec.id).status
        is_final = status in ("complete", "stopped")
        # Later trials share a draft's pruning steps, and a queued trial has yet to claim the stages it needs.
        is_deferred = is_final and bool(slot.spec.draft_epochs or self._controller.has_queued_trials())
        if is_deferred:
            self._deferred_cleanup_ids.append(slot.spec.id)
        self._lock_manager.release.remote(slot.spec.id, delete_unused=is_final and not is_deferred)

    def _should_keep_standby_workers(self) -> bool:
        return time.monotonic() < self._standby_deadline and self._controller.is_waiting_for_baseline()

    def _log_idle_reason(self, reason: str | None) -> None:
        if reason and reason != self._idle_reason:
            logger.info("A slot is idle, because %s.", reason)
        self._idle_reason = reason


def _describe_worker_failure(error_text: str) -> str:
    # Ray reports a kill by its memory monitor only as text, and appends advice on its own settings.
    if "running low on memory" in error_text:
        return "its worker died: it ran out of memory"
    return f"its worker died: {error_text.rpartition('\n')[2]}"


class _Searcher(Searcher):
    def __init__(self, adapter: TuneAdapter) -> None:
        super().__init__()
        self._adapter = adapter

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        return self._adapter.suggest_config(trial_id)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The controller has already passed the trial's record to the search."""

    def save(self, checkpoint_path: str) -> None:
        """The records are the only state: a resumed sweep rebuilds its study from them."""
        Path(checkpoint_path).touch()


class _Scheduler(FIFOScheduler):
    """Tune's own halving schedulers rank by one metric, and a Pareto front has at least two."""

    def __init__(self, adapter: TuneAdapter) -> None:
        super().__init__()
        self._adapter = adapter

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        self._adapter.register_trial(trial)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        return self._adapter.handle_result(trial, result)

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        """Tune calls this in each iteration of its loop. The inherited method scans all ended trials."""
        self._adapter.resume_released_trials(tune_controller)
        return self._adapter.select_pending_trial()


class _Stopper(tune.Stopper):
    """Unlike the scheduler, it also ends the trials that are suspended or waiting for a node."""

    def __init__(self, controller: TrialController, root: StoragePath) -> None:
        self._controller = controller
        self._root = root

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Tune pickles its state, which is never restored."""
        return object, ()

    def stop_all(self) -> bool:
        raise_if_lease_lost(self._root)
        return self._controller.should_stop_sweep()
