"""Measures the latency of each architecture on each target once, and repeats disturbed measurements."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from pathlib import Path

import moocore

from slimcore.errors import SlimError
from slimcore.export.float_layers import mark_float_layers
from slimcore.image_size import ImageSize, get_height_width
from slimcore.latency.client import TargetClient, TargetUnreachableError
from slimcore.latency.disturbance import MAX_ATTEMPTS, MAX_SLOWDOWN, get_slowdown, is_disturbed
from slimcore.results import LatencyMeasurement
from sweeps.latency.cache import LatencyCache
from tracking.analysis.latency_drift import format_disturbance_warning, list_disturbed_trials
from tracking.records import BASELINE_TRIAL_ID, TrialRecord, TrialStatus
from tracking.storage.integrity import open_stored_file
from tracking.storage.path import StoragePath
from tracking.storage.trial_repository import TrialRepository

logger = logging.getLogger(__name__)

LATENCY_WAIT_TIMEOUT_S = 15.0
"""The longest that a trial waits for its latency. A later measurement can still stop its fine-tuning."""
RECONNECT_INTERVAL_S = 30.0
"""Between attempts to reach an unreachable target."""
MAX_ROUNDS = 2
"""How often one entry is measured while trials run, and again after them. A round has up to MAX_ATTEMPTS."""
_UNEVALUATED_RANK = 0.5
"""Between the first two Pareto ranks: measuring an unevaluated model may save its fine-tuning."""


class LatencyService:
    """Fills one target's `LatencyCache`. Each target has its own thread, so a slow one delays no other.

    The controller's thread calls `request_measurement` and `is_measurement_pending`.

    Args:
        repository: The records, in which the measurements are stored.
        root: The sweep's directory.
        target: The target's name.
        client: Runs the benchmarks.
        input_shape: The sweep's input height and width, which apply to a record without an `imgsz`.

    Attributes:
        conversion_key: The target's key in `EvaluationResult.converted`.
        wakeup: Set when `measure_next_model` may have something to do.
    """

    def __init__(
        self,
        repository: TrialRepository,
        root: StoragePath,
        target: str,
        client: TargetClient,
        input_shape: tuple[int, int],
    ) -> None:
        self.target = target
        self.conversion_key = client.target.conversion_key
        self.wakeup = threading.Event()
        self._repository = repository
        self._root = root
        self._client = client
        self._cache = LatencyCache(repository, target, client, input_shape)
        self._connection_error: TargetUnreachableError | None = None
        self._reconnect_time = 0.0
        self._last_round_duration_s = 0.0
        self._pending_count = 0
        self._is_under_load = False
        """Whether the last round was disturbed throughout. Repeats then wait for an undisturbed one."""
        self._have_trials_ended = False

    def load_cached_measurements(self, *, remeasure: bool = False) -> int:
        """Fill the cache from the records, and delete the measurements from another environment.

        Args:
            remeasure: Load nothing, unless a complete trial lacks a measurement.

        Returns:
            The number of deleted measurements.
        """
        self._cache.delete_measurements_of_other_files()
        trials, environment = self._repository.list_trials(), self._client.conditions
        has_gaps = bool(self._list_unmeasured_trial_ids())
        deleted_count = 0
        for trial in trials:
            measurement = trial.timings.get(self.target)
            if measurement and measurement.conditions != environment:
                self._repository.set_latency(trial.id, self.target, None)
                deleted_count += 1
            elif measurement and (has_gaps or not remeasure):
                self._cache.get_entry(trial).measurement = measurement
        baseline_ms = self._get_baseline_ms()
        for entry in self._cache.list_entries():
            if entry.measurement and remeasure:
                entry.is_pinned = not is_disturbed(entry.measurement, baseline_ms)
            elif entry.measurement:
                entry.is_pinned = entry.measurement.is_final
        return deleted_count

    def request_measurement(self, trial_id: str) -> None:
        """Give an exported trial its cached measurement, or have it measured in the background."""
        if measurement := self._cache.get_entry(self._repository[trial_id]).measurement:
            self._repository.set_latency(trial_id, self.target, measurement)
        self.wakeup.set()

    def is_measurement_pending(self, trial: TrialRecord) -> bool:
        """Return whether the trial's first round has yet to end, and can do so within the timeout."""
        entry = self._cache.get_entry(trial)
        if self.target in trial.timings or entry.error or entry.round_count:
            return False
        backlog_s = max(1, self._pending_count) * self._last_round_duration_s
        return not self._connection_error and backlog_s < LATENCY_WAIT_TIMEOUT_S

    def measure_next_model(self, statuses: Collection[TrialStatus] = ("running", "complete")) -> bool:
        """Run one round for the pending model with the highest priority.

        Args:
            statuses: Only trials with one of these are measured.

        Returns:
            False if nothing is pending.

        Raises:
            TargetUnreachableError: The target does not answer, or did not at the last attempt.
        """
        self._cache.delete_measurements_of_other_files()
        pending_trials = self._list_pending_trials(statuses)
        self._pending_count = len(pending_trials)
        if not pending_trials or not self._repository[BASELINE_TRIAL_ID].onnx:
            return False
        if self._connection_error and time.monotonic() < self._reconnect_time:
            raise self._connection_error.with_traceback(None)
        trial = self._select_next_trial(pending_trials)
        max_attempts = MAX_ATTEMPTS
        # Under lasting load, repeats would only delay the trials that wait for a measurement.
        if self._is_under_load and (not self._have_trials_ended or self._cache.get_entry(trial).measurement):
            max_attempts = 1
        key = self._cache.get_key(trial)
        measurement = self._run_round(trial, max_attempts)
        # The key changes if the baseline's floating-point layers were found during the round.
        if measurement and key == self._cache.get_key(trial):
            self._record_round(trial, measurement)
        self.wakeup.set()
        return True

    def measure_remaining_models(self, is_out_of_time: Callable[[], bool] = lambda: False) -> list[str]:
        """Measure the complete trials that are unmeasured or disturbed. Call it when no trial is running.

        Args:
            is_out_of_time: Whether the sweep's time limit has passed.

        Returns:
            A warning for each cause of a missing measurement.
        """
        self._connection_error = None
        self._have_trials_ended = True
        self._is_under_load = False
        for entry in self._cache.list_entries():
            entry.error = None
            entry.round_count = 0
        try:
            while self.measure_next_model({"complete"}):
                if is_out_of_time() and self._last_round_duration_s > LATENCY_WAIT_TIMEOUT_S:
                    return [
                        "The time limit has passed. Run `slimsweep latency` to measure every model on "
                        f"{self.target}."
                    ]
                if is_out_of_time() and self._is_under_load:
                    # Only models without a measurement are worth more time.
                    for entry in self._cache.list_entries():
                        entry.is_pinned = entry.measurement is not None
            if self._is_under_load:
                self._remeasure_on_slower_machine(is_out_of_time)
                while self.measure_next_model({"complete"}):
                    pass
        except TargetUnreachableError as error:
            return [f"{error} Once it is reachable, run the same command again to measure the other models."]
        for trial in self._list_disturbed_trials():
            if self._cache.get_entry(trial).round_count:
                self._cache.store_measurement(
                    trial, trial.timings[self.target].model_copy(update={"is_final": True})
                )
        return [entry.error for entry in self._cache.list_entries() if entry.error and not entry.measurement]

    def remeasure_models(self) -> list[str]:
        """Measure the complete trials that lack a latency. If that adds none, measure all the others again.

        Returns:
            A warning for each cause of a missing measurement, and one if stored measurements were kept.
        """
        self.load_cached_measurements(remeasure=True)
        unmeasured_ids = self._list_unmeasured_trial_ids()
        pinned_entries = [entry for entry in self._cache.list_entries() if entry.is_pinned]
        warnings = self.measure_remaining_models()
        if not pinned_entries:
            return warnings
        if self._list_unmeasured_trial_ids() != unmeasured_ids:
            return [
                *warnings,
                f"Only the models that lacked a latency on {self.target} were measured. Run `slimsweep "
                "latency` again to measure the others.",
            ]
        # Otherwise a model that always fails would prevent every later measurement of the others.
        for entry in self._cache.list_entries():
            entry.is_pinned = entry.error is not None
        for entry in pinned_entries:
            entry.measurement = None
        return list(dict.fromkeys([*warnings, *self.measure_remaining_models()]))

    def describe_disturbed_trials(self) -> str | None:
        """Return a warning that names the complete trials whose measurement is disturbed, if any."""
        return format_disturbance_warning([trial.id for trial in self._list_disturbed_trials()], self.target)

    def _get_baseline_ms(self) -> float | None:
        return self._repository.get_baseline_latency(self.target)

    def _list_unmeasured_trial_ids(self) -> list[str]:
        return [
            trial.id
            for trial in self._repository.list_trials()
            if trial.status == "complete" and self.target not in trial.timings
        ]

    def _list_disturbed_trials(self) -> list[TrialRecord]:
        return list_disturbed_trials(self._repository.list_trials(), self.target, self._get_baseline_ms())

    def _list_pending_trials(self, statuses: Collection[TrialStatus]) -> list[TrialRecord]:
        """Return the trials that await a first round, or else those that are due a repeat.

        A record that lacks its cached measurement is given it.
        """
        unmeasured, repeats, baseline_ms = [], [], self._get_baseline_ms()
        for trial in self._repository.list_trials():
            entry = self._cache.get_entry(trial)
            measurement = entry.measurement
            if measurement and trial.timings.get(self.target) is not measurement:
                self._repository.set_latency(trial.id, self.target, measurement)
            if not trial.onnx or trial.status not in statuses:
                continue
            if entry.error or entry.is_pinned or entry.round_count >= MAX_ROUNDS:
                continue
            if measurement and not is_disturbed(measurement, baseline_ms):
                continue
            if not entry.round_count and (not measurement or self._have_trials_ended):
                unmeasured.append(trial)
            elif not self._is_under_load:
                repeats.append(trial)
        return unmeasured or repeats

    def _select_next_trial(self, pending_trials: list[TrialRecord]) -> TrialRecord:
        """Prioritize the baseline, then the Pareto front of mAP and FLOPs, then unevaluated models."""
        ranks: dict[str, float] = {}
        if any(trial.measures for trial in pending_trials):
            results = {trial.id: trial.measures for trial in self._repository.list_trials() if trial.measures}
            points = [[-result.val.map50_95, result.gflops] for result in results.values()]
            ranks = dict(zip(results, moocore.pareto_rank(points), strict=True))
        ranks[BASELINE_TRIAL_ID] = -1
        return min(pending_trials, key=lambda trial: ranks.get(trial.id, _UNEVALUATED_RANK))

    def _run_round(self, trial: TrialRecord, max_attempts: int) -> LatencyMeasurement | None:
        """Return None if the model fails, and raise `TargetUnreachableError` if the target does."""
        if self._have_trials_ended:
            logger.info("The sweep is waiting for the latency of %s on %s.", trial.id, self.target)
        start_time = time.monotonic()
        baseline_ms, measurement = self._get_baseline_ms(), None
        try:
            measurement = self._measure_trial(trial, baseline_ms, max_attempts)
            self._is_under_load = is_disturbed(measurement, baseline_ms)
        except TargetUnreachableError as error:
            self._connection_error = TargetUnreachableError(f"Target '{self.target}' is unreachable. {error}")
            self._reconnect_time = time.monotonic() + RECONNECT_INTERVAL_S
            raise self._connection_error from error
        except (SlimError, OSError) as error:
            logger.debug("Cannot measure %s on %s.", trial.id, self.target, exc_info=True)
            self._cache.get_entry(trial).error = f"{trial.id} has no latency on {self.target}. {error}"
            if not self._have_trials_ended:
                logger.warning(
                    "%s It is measured again after the last trial.", self._cache.get_entry(trial).error
                )
        self._connection_error = None
        self._last_round_duration_s = time.monotonic() - start_time
        return measurement

    def _measure_trial(
        self, trial: TrialRecord, baseline_ms: float | None, max_attempts: int
    ) -> LatencyMeasurement:
        key = self._cache.get_key(trial)
        model_file = (str(trial.onnx), key.float_layers)
        baseline_file = (str(self._repository[BASELINE_TRIAL_ID].onnx), key.base_float_layers)
        fields: dict[str, object] = {
            "float_layers": key.float_layers,
            "base_float_layers": key.base_float_layers,
        }
        with ExitStack() as stack:
            paths = {}
            for file, float_layers in {model_file, baseline_file}:
                stored_path = stack.enter_context(open_stored_file(self._root, file))
                paths[file, float_layers] = stack.enter_context(mark_float_layers(stored_path, float_layers))
            measurement = self._client.measure_latency(
                paths[model_file], paths[baseline_file], baseline_ms=baseline_ms, max_attempts=max_attempts
            )
            if self.conversion_key and model_file == baseline_file:
                fields["float32_median_ms"] = self._measure_in_float32(paths[baseline_file], measurement)
        return measurement.model_copy(update=fields)

    def _measure_in_float32(self, path: Path, measurement: LatencyMeasurement) -> float | None:
        """Return the fp32 median in ms at the machine's speed in `measurement`, or None if fp32 fails."""
        try:
            return measurement.median_ms * self._client.measure_precision_speedup(path)
        except TargetUnreachableError:
            raise
        except SlimError as error:
            logger.debug("The baseline has no fp32 latency on %s. %s", self.target, error)
            return None

    def _record_round(self, trial: TrialRecord, measurement: LatencyMeasurement) -> None:
        """Publish a round's result, unless an earlier one was less disturbed.

        If its own runs show a disturbance, it is published only once no later round can replace it.
        If only its baseline is slow, the machine is slower for now, and it stands until it is repeated.
        """
        entry, baseline_ms = self._cache.get_entry(trial), self._get_baseline_ms()
        previous = entry.measurement
        if is_disturbed(measurement):
            previous = previous or trial.timings.get(self.target)
        if previous and get_slowdown(previous, baseline_ms) <= get_slowdown(measurement, baseline_ms):
            self._cache.store_measurement(trial, previous)
        elif self._have_trials_ended or not is_disturbed(measurement):
            self._cache.store_measurement(trial, measurement)
        else:
            logger.info(
                "%s has no latency on %s yet, because other load disturbed its measurement. "
                "It is measured again when the load has passed, or after the last trial.",
                trial.id,
                self.target,
            )
        # Last, because this releases a waiting trial, whose record must have the measurement by then.
        entry.round_count += 1

    def _remeasure_on_slower_machine(self, is_out_of_time: Callable[[], bool]) -> None:
        """If the machine has become permanently slower, replace the measurements from when it was faster.

        None is replaced unless each of their repeats is slow too, with no disturbance in its own runs.
        """
        slow_baselines_ms = [
            trial.timings[self.target].base_median_ms
            for trial in self._list_disturbed_trials()
            if not is_disturbed(trial.timings[self.target])
        ]
        if not slow_baselines_ms:
            return
        outdated_trials = {
            self._cache.get_key(trial): trial
            for trial in self._repository.list_trials()
            if self.target in trial.timings
            and MAX_SLOWDOWN * trial.timings[self.target].base_median_ms < min(slow_baselines_ms)
        }
        replacements = []
        for trial in outdated_trials.values():
            if self._cache.get_entry(trial).is_pinned or is_out_of_time():
                return
            measurement = self._run_round(trial, max_attempts=1)
            if not measurement or not self._is_under_load or is_disturbed(measurement):
                return
            replacements.append((trial, measurement))
        for trial, measurement in replacements:
            self._cache.store_measurement(trial, measurement)


def create_latency_services(
    repository: TrialRepository, root: StoragePath, clients: Mapping[str, TargetClient], imgsz: ImageSize
) -> list[LatencyService]:
    """Create one service for each target in `clients`, in a sweep whose base model has `imgsz`."""
    return [
        LatencyService(repository, root, name, client, get_height_width(imgsz))
        for name, client in clients.items()
    ]
