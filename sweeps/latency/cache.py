"""The latency cache of one target. Trials with the same key share one measurement."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from slimcore.image_size import get_height_width
from slimcore.latency.client import TargetClient
from slimcore.results import LatencyMeasurement
from tracking.records import BASELINE_TRIAL_ID, TrialRecord
from tracking.storage.trial_repository import TrialRepository


class LatencyKey(NamedTuple):
    """Everything that a latency depends on. Weights are not part of it."""

    architecture: str | None
    """`TrialRecord.shape`."""
    input_shape: tuple[int, int]
    target: str
    environment: str
    """The serialized `BenchmarkEnvironment`."""
    float_layers: tuple[str, ...]
    """The layers that an INT8 file keeps in floating point. There are none until the trial is evaluated."""
    base_float_layers: tuple[str, ...]
    """Those of the baseline, which every measurement is relative to."""


@dataclass
class LatencyCacheEntry:
    """The state of one key. Its measurement is stored in the `timings` of every trial with that key."""

    measurement: LatencyMeasurement | None = None
    error: str | None = None
    """Why the model could not be benchmarked."""
    round_count: int = 0
    is_pinned: bool = False
    """Whether `measurement` must not be replaced."""


class LatencyCache:
    """Maps trials to entries, and writes each entry's measurement to their records.

    Args:
        repository: The records, in which the measurements are stored.
        target: The target's name.
        client: Provides the target's benchmark environment and conversion key.
        input_shape: The sweep's input height and width, which apply to a record without an `imgsz`.
    """

    def __init__(
        self, repository: TrialRepository, target: str, client: TargetClient, input_shape: tuple[int, int]
    ) -> None:
        self._repository = repository
        self._target = target
        self._client = client
        self._input_shape = input_shape
        self._entries: dict[LatencyKey, LatencyCacheEntry] = {}

    def get_key(self, trial: TrialRecord) -> LatencyKey:
        """Return the key of `trial`. It changes when its or the baseline's `float_layers` are found."""
        input_shape = get_height_width(trial.imgsz) if trial.imgsz else self._input_shape
        float_layers = self._get_float_layers(trial), self._get_base_float_layers()
        return LatencyKey(trial.shape, input_shape, self._target, self._environment, *float_layers)

    def get_entry(self, trial: TrialRecord) -> LatencyCacheEntry:
        """Return the entry for the key of `trial`, which is created empty if there is none."""
        key = self.get_key(trial)
        return self._entries.get(key) or self._entries.setdefault(key, LatencyCacheEntry())

    def list_entries(self) -> list[LatencyCacheEntry]:
        return list(self._entries.values())

    def store_measurement(self, trial: TrialRecord, measurement: LatencyMeasurement) -> None:
        """Store a measurement in the cache, and in every record that has the key of `trial`."""
        self.get_entry(trial).measurement = measurement
        key = self.get_key(trial)
        for record in self._repository.list_trials():
            if self.get_key(record) == key:
                self._repository.set_latency(record.id, self._target, measurement)

    def delete_measurements_of_other_files(self) -> None:
        """Delete the measurements that predate the choice of a model's floating-point layers."""
        base_float_layers = self._get_base_float_layers()
        for trial in self._repository.list_trials():
            measurement = trial.timings.get(self._target)
            expected_layers = (self._get_float_layers(trial), base_float_layers)
            if measurement and (measurement.float_layers, measurement.base_float_layers) != expected_layers:
                self._repository.set_latency(trial.id, self._target, None)

    @functools.cached_property
    def _environment(self) -> str:
        return self._client.conditions.model_dump_json()

    def _get_float_layers(self, trial: TrialRecord) -> tuple[str, ...]:
        return trial.measures.get_float_layers(self._client.target.conversion_key) if trial.measures else ()

    def _get_base_float_layers(self) -> tuple[str, ...]:
        if BASELINE_TRIAL_ID not in self._repository:
            return ()
        return self._get_float_layers(self._repository[BASELINE_TRIAL_ID])
