"""Keeps an in-memory Optuna study equal to the trial records, and asks it for each trial's settings."""

import dataclasses
import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

from optuna.samplers import BaseGASampler, BaseSampler, GPSampler, NSGAIISampler, RandomSampler, TPESampler
from optuna.trial import FrozenTrial

from sweeps.config.schema import SamplerName
from sweeps.search.bisection import get_drop_unit, get_target_drops
from sweeps.search.extension import select_trial_to_extend
from sweeps.search.history import HistoryReader, SettingsKey, ShapeObservation
from sweeps.search.priors import compute_prior_metrics, convert_prior_params
from sweeps.search.sampler import BisectionSampler
from sweeps.search.space import SIZE_PARAM_NAMES, SearchParams, SearchSpace
from sweeps.search.storage import MutableStorage
from sweeps.search.trial_metrics import TrialMetrics
from tracking.analysis.optuna_study import convert_record, create_study
from tracking.records import Objective, SettingValue, TrialRecord, WarmStart

logger = logging.getLogger(__name__)

STARTUP_TRIAL_COUNT = 6
"""The default `startup_trial_count`. A sweep raises it to the number of trials that run at once."""
_RATIO_TOLERANCE = 1e-3
"""Settings round a ratio to three digits."""

MinRatios = Mapping[tuple[str | None, str | None], float]
"""The result of `ShapeObservation.get_min_ratio`, by the settings `imgsz` and `activation`."""


class SweepSearch:
    """The ask-and-tell interface between the controller and an Optuna sampler.

    With any sampler, a suggestion that repeats a trial or is predicted to violate a limit is resampled at
    random. The study's latency objective is `log_latency_ratio`: log2 of the latency over the baseline's.

    Args:
        space: The search space.
        objectives: The metrics to optimize.
        metrics: Relates each trial to the unpruned models, whose records the search keeps up to date.
        previous_trials: The records of the searched trials of a resumed sweep.
        seed: The seed of the sweep.
        sampler: The name of the sampler.
        warm_start: An earlier sweep's trials. They inform the sampler, and the best one is repeated first.
        startup_trial_count: How many trials precede model-based sampling.
        max_resample_attempts: Random samples after which the space is considered exhausted.

    Attributes:
        study: The Optuna study. It includes the trials of `warm_start`, and omits previous trials that lie
            outside `space`.
        is_exhausted: Whether the last suggestion repeats a trial, since no untried settings were found.
    """

    def __init__(
        self,
        space: SearchSpace,
        objectives: Sequence[Objective],
        metrics: TrialMetrics,
        previous_trials: Iterable[TrialRecord],
        *,
        seed: int,
        sampler: SamplerName = "default",
        warm_start: WarmStart | None = None,
        startup_trial_count: int = STARTUP_TRIAL_COUNT,
        max_resample_attempts: int = 100,
    ) -> None:
        self._space = space
        self._objectives = ["log_latency_ratio" if name == "latency_ms" else name for name in objectives]
        self._metrics = metrics
        self._limits = metrics.limits
        self._prefers_accuracy = metrics.limits.get_preference() == "accuracy"
        self._warm_start = warm_start
        self._max_resample_attempts = max_resample_attempts
        self._trial_numbers: dict[str, int] = {}
        self._records: dict[str, TrialRecord] = {}
        self.is_exhausted = False

        included_trials, excluded_settings = [], []
        for record in previous_trials:
            # A resumed sweep must not repeat the random numbers of its previous runs.
            seed += 1
            if space.to_params(record.settings) is not None:
                included_trials.append(record)
            elif not self.needs_new_settings(record):
                excluded_settings.append(record.settings)
        self._history_reader = HistoryReader(space, excluded_settings)
        self._random_sampler = RandomSampler(seed)
        self._storage = MutableStorage()
        self.study = create_study(
            self._objectives,
            sampler=self._create_sampler(sampler, seed, startup_trial_count, excluded_settings),
            storage=self._storage,
        )
        self._add_previous_trials(included_trials)

    def is_ready(self) -> bool:
        """Return whether the baseline is evaluated. No trial starts earlier, since it may fail its check."""
        return self._metrics.baseline.status == "complete"

    def needs_new_settings(self, record: TrialRecord) -> bool:
        """Return whether the trial failed with settings that the search space no longer contains."""
        if not record.is_searched or record.status != "failed":
            return False
        return self._space.to_params(record.settings) is None

    def suggest_settings(self, trial_id: str) -> dict[str, SettingValue]:
        """Add a running trial to the study and return its settings, which are untried if any such remain."""
        shapes = self._metrics.observe_shapes(self._space.shapes, self._records.values())
        min_ratios = {
            (shape.imgsz, activation): shape.get_min_ratio(activation)
            for shape in shapes
            for activation in self._space.activations
        }
        self.study.set_user_attr("shapes", [dataclasses.asdict(shape) for shape in shapes])
        if measures := self._metrics.baseline.measures:
            self.study.set_user_attr("baseline_map50_95", measures.val.map50_95)
            # Not earlier, since they are mapped to the shapes and relative to the baseline's score.
            if self._warm_start and "initial_params" not in self.study.user_attrs:
                self._add_priors(self._warm_start, shapes, measures.val.map50_95)
        tried_keys = self._history_reader.read_history(self.study).collect_keys()

        trial = self.study.ask(self._space.distributions)
        params = trial.params
        if not tried_keys and not self._trial_numbers and "initial_params" in self.study.user_attrs:
            params = self._fit_initial_params(min_ratios)
        if self._is_duplicate(params, tried_keys) or self._is_below_min_ratio(params, min_ratios):
            logger.debug("Resampling %s: %s is a duplicate or below %s.", trial_id, params, min_ratios)
            frozen_trial = self.study.get_trials(deepcopy=False)[trial.number]
            params = self._sample_untried_params(frozen_trial, tried_keys, min_ratios) or params
        self.is_exhausted = self._is_duplicate(params, tried_keys)

        settings = self._space.to_settings(params)
        self._trial_numbers[trial_id] = trial.number
        self._write_trial(TrialRecord(id=trial_id, status="running", settings=settings, started=time.time()))
        return settings

    def suggest_extension(self, trial_id: str) -> TrialRecord | None:
        """Add a running trial that continues the likely pick's fine-tuning, and return that pick's record.

        Returns:
            None, and adds no trial, if no fully trained trial is within or near the limits.
        """
        extended_ids = {record.extends for record in self._records.values()}
        study_trials = self.study.get_trials(deepcopy=False)
        candidates = {
            record.id: self._history_reader.create_observation(study_trials[self._trial_numbers[record.id]])
            for record in self._records.values()
            if not record.draft and not record.extends and record.id not in extended_ids
        }
        assert self._metrics.baseline.measures
        baseline_score = self._metrics.baseline.measures.val.map50_95
        target_drops = {} if self._prefers_accuracy else get_target_drops(self._limits, baseline_score)
        parent_id = select_trial_to_extend(candidates, target_drops, get_drop_unit(baseline_score))
        if parent_id is None:
            return None
        parent = self._records[parent_id]
        record = TrialRecord(id=trial_id, status="running", settings=parent.settings, started=time.time())
        self._trial_numbers[trial_id] = self._add_running_trial(self._convert_record(record))
        return parent

    def tell(self, record: TrialRecord) -> None:
        """Update the study from any model's record, in any state and any number of times."""
        if not record.is_searched:
            previous = self._metrics.baseline
            self._metrics.update_unpruned_model(record)
            baseline = self._metrics.baseline
            # Every trial's metrics are relative to these.
            if (previous.measures, previous.timings) != (baseline.measures, baseline.timings):
                for trial_record in self._records.values():
                    self._write_trial(trial_record)
        elif record.id in self._trial_numbers and record is not self._records.get(record.id):
            self._records[record.id] = record
            self._write_trial(record)

    def refresh_trials(self, get_record: Callable[[str], TrialRecord]) -> None:
        """Call `tell` with the current version of each known record, which may have a new latency."""
        for trial_id in [*self._metrics.unpruned_ids, *self._records]:
            self.tell(get_record(trial_id))

    def _create_sampler(
        self,
        name: SamplerName,
        seed: int,
        startup_trial_count: int,
        excluded_settings: Sequence[Mapping[str, SettingValue]],
    ) -> BaseSampler:
        match name:
            case "default":
                return BisectionSampler(
                    self._space,
                    limits=self._limits,
                    startup_trial_count=startup_trial_count,
                    seed=seed,
                    excluded_settings=excluded_settings,
                )
            case "tpe":
                return TPESampler(seed=seed, n_startup_trials=startup_trial_count, constant_liar=True)
            case "gp":
                return GPSampler(seed=seed, n_startup_trials=startup_trial_count)
            case "nsga2":
                # Crossover needs two parents.
                return NSGAIISampler(seed=seed, population_size=max(2, startup_trial_count))
            case "random":
                # Its sequence must differ from that of the resampler.
                return RandomSampler(seed + 1)

    def _add_previous_trials(self, records: Sequence[TrialRecord]) -> None:
        for record in records:
            running_trial = self._convert_record(record.model_copy(update={"status": "running"}))
            self._trial_numbers[record.id] = self._add_running_trial(running_trial)
        for record in records:
            self.tell(record)

    def _add_priors(
        self, warm_start: WarmStart, shapes: Sequence[ShapeObservation], baseline_score: float
    ) -> None:
        for prior in warm_start.trials:
            params = convert_prior_params(prior, self._space, shapes)
            if prior.id == warm_start.best_trial:
                self.study.set_user_attr("initial_params", params)
            running_trial, complete_trial = (
                convert_record(
                    TrialRecord(id=prior.id, status=status, draft=prior.draft_epochs, started=time.time()),
                    params=params,
                    distributions=self._space.distributions,
                    metrics=compute_prior_metrics(prior, baseline_score),
                    objectives=self._objectives,
                    limits=self._limits,
                )
                for status in ("running", "complete")
            )
            complete_trial.set_user_attr("is_prior", True)
            number = self._add_running_trial(running_trial)
            self._storage.update_trial(self.study.study_name, number, complete_trial)

    def _add_running_trial(self, trial: FrozenTrial) -> int:
        """Add `trial` to the study, and return its number."""
        self.study.add_trial(trial)
        stored_trial = self.study.get_trials(deepcopy=False)[-1]
        # A genetic sampler ignores a trial that was not assigned a generation while it was running.
        if isinstance(self.study.sampler, BaseGASampler):
            self.study.sampler.get_trial_generation(self.study, stored_trial)
        return stored_trial.number

    def _fit_initial_params(self, min_ratios: MinRatios) -> SearchParams:
        """Return the earlier sweep's best parameters, with a ratio that meets this sweep's size limits."""
        params = self.study.user_attrs["initial_params"]
        if not self._space.ratio_bounds:
            return params
        low, high = self._space.ratio_bounds
        ratio = low if self._prefers_accuracy else params["ratio"]
        return params | {"ratio": min(high, max(ratio, _get_min_ratio(min_ratios, params, default=0)))}

    def _write_trial(self, record: TrialRecord) -> None:
        number = self._trial_numbers[record.id]
        self._storage.update_trial(self.study.study_name, number, self._convert_record(record))

    def _convert_record(self, record: TrialRecord) -> FrozenTrial:
        params = self._space.to_params(record.settings)
        if params is None:
            raise ValueError(f"The settings of trial {record.id} are outside the space: {record.settings}.")
        trial = convert_record(
            record,
            params=params,
            distributions=self._space.distributions,
            metrics=self._metrics.compute_metrics(record),
            objectives=self._objectives,
            limits=self._limits,
        )
        trial.set_user_attr("stop_reason", record.stop_reason)
        return trial

    def _is_duplicate(self, params: SearchParams, tried_keys: set[SettingsKey]) -> bool:
        return self._history_reader.get_configuration(params).key in tried_keys

    def _is_below_min_ratio(self, params: SearchParams, min_ratios: MinRatios) -> bool:
        """Return whether `params` would violate a limit that another ratio or shape might meet."""
        min_ratio = _get_min_ratio(min_ratios, params, default=0)
        if min(min_ratios.values(), default=0) > self._space.max_ratio:
            min_ratio = self._space.max_ratio
        return params["ratio"] + _RATIO_TOLERANCE < min_ratio

    def _sample_untried_params(
        self, trial: FrozenTrial, tried_keys: set[SettingsKey], min_ratios: MinRatios
    ) -> SearchParams | None:
        """Return random untried parameters, as close to their minimum ratio as possible if none reach it."""
        infeasible_candidates = []
        for attempt in range(self._max_resample_attempts):
            params = dict(trial.params)
            # If accuracy is preferred, a random size would waste the trial, so other recipes come first.
            keeps_size = self._prefers_accuracy and attempt < self._max_resample_attempts / 2
            for name, distribution in self._space.distributions.items():
                if not distribution.single() and not (keeps_size and name in SIZE_PARAM_NAMES):
                    params[name] = self._random_sampler.sample_independent(
                        self.study, trial, name, distribution
                    )
            if self._space.ratio_bounds and self._is_below_min_ratio(params, min_ratios):
                params["ratio"] = min(_get_min_ratio(min_ratios, params, default=1), self._space.max_ratio)
            if self._is_duplicate(params, tried_keys):
                continue
            if not self._is_below_min_ratio(params, min_ratios):
                return params
            infeasible_candidates.append(params)
        return max(infeasible_candidates, key=lambda candidate: candidate["ratio"], default=None)


def _get_min_ratio(min_ratios: MinRatios, params: SearchParams, *, default: float) -> float:
    return min_ratios.get((params.get("imgsz"), params.get("activation")), default)
