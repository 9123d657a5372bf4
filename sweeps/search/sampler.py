"""The default Optuna sampler, which searches a model's size apart from its other settings."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, override

from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler, TPESampler
from optuna.trial import FrozenTrial

from sweeps.search.bisection import (
    RatioObservation,
    bisect_ratio,
    get_drop_unit,
    get_target_drops,
    is_unexplored,
)
from sweeps.search.history import History, HistoryReader, Observation, SettingsKey, ShapeObservation
from sweeps.search.size_selection import SizeSelector
from sweeps.search.space import SearchParams, SearchSpace
from tracking.limits import Limits
from tracking.records import SettingValue


class BisectionSampler(BaseSampler):
    """Bisects the pruning ratio around the target mAP drops, and explores the other settings in between.

    The incumbent is the fastest complete trial within the primary target drop. Most trials keep its settings
    and bisect the ratio. The others try new settings at its ratio. Once the bisection has converged, or if
    `ratio` is not a range, multi-objective TPE samples every parameter.

    Bisection needs one dimension, and ignores how far a trial missed. So `SizeSelector` replaces it if the
    input shape or the activation is searched, if an earlier sweep's trials are priors, or if the limits
    prefer accuracy.

    The sampler keeps no trial state. It reads the trials through `HistoryReader`, and the study's optional
    user attributes `baseline_map50_95`, `shapes` (the fields of each `ShapeObservation`) and
    `initial_params` (the recipe to use until there is an incumbent).

    Args:
        space: The search space. Trials must be asked for with its `distributions`.
        limits: The user's limits, which determine the target drops.
        startup_trial_count: Until this many trials have started, settings are spread evenly, not sampled.
        seed: The seed of TPE and of `SizeSelector`.
        excluded_settings: The settings of previous trials that lie outside `space`.
        exploration_interval: One trial in this many explores the other settings.
        max_concurrent_bisections: The most running trials with the incumbent's settings. More would
            subdivide intervals before any result narrows them.
        min_interval: The width, in log compression, at which an interval has converged. Models that are
            closer in size differ mostly by noise.
        max_draft_map_deficit: The most mAP that a full fine-tune is expected to gain over a draft. A draft
            that misses the target by less is repeated with a full fine-tune.
        max_size_overshoot: A pruned model that exceeds its requested size by this factor has reached the
            highest ratio that its settings allow.
    """

    def __init__(
        self,
        space: SearchSpace,
        *,
        limits: Limits,
        startup_trial_count: int,
        seed: int | None = None,
        excluded_settings: Iterable[Mapping[str, SettingValue]] = (),
        exploration_interval: int = 3,
        max_concurrent_bisections: int = 6,
        min_interval: float = 0.07,
        max_draft_map_deficit: float = 0.04,
        max_size_overshoot: float = 1.1,
    ) -> None:
        self._space = space
        self._limits = limits
        self._seed = seed
        self._startup_trial_count = startup_trial_count
        self._exploration_interval = exploration_interval
        self._max_concurrent_bisections = max_concurrent_bisections
        self._min_interval = min_interval
        self._max_draft_map_deficit = max_draft_map_deficit
        self._max_size_overshoot = max_size_overshoot
        self._history_reader = HistoryReader(space, excluded_settings)
        self._tpe_sampler = TPESampler(seed=seed, n_startup_trials=2, constant_liar=True)

    @override
    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self._space.distributions

    @override
    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> SearchParams:
        """Return the parameters that are not left to TPE."""
        history = self._history_reader.read_history(study)
        attributes = study.user_attrs
        shapes = [ShapeObservation(**fields) for fields in attributes.get("shapes", [{}])]
        target_drops = get_target_drops(self._limits, attributes.get("baseline_map50_95"))
        incumbent = self._find_incumbent(history, target_drop=next(iter(target_drops)))
        best_params = attributes.get("initial_params") or self._space.get_default_params()
        if incumbent and incumbent.params:
            best_params = incumbent.params
        recipe_key = self._history_reader.get_configuration(best_params).recipe_key

        selector = None
        activations = self._space.activations
        if shapes and (
            self._space.shapes or len(activations) > 1 or history.priors or self._prefers_accuracy
        ):
            selector = SizeSelector(
                history,
                shapes,
                recipe_key,
                activations=activations,
                drop_unit=get_drop_unit(attributes.get("baseline_map50_95")),
                target_drops={} if self._prefers_accuracy else target_drops,
                min_interval=self._min_interval,
                seed=self._seed,
            )
        if not self._space.ratio_bounds:
            return self._get_listed_ratio_params(history, selector)

        low, high = self._get_ratio_bounds(history, recipe_key)
        size_params = None
        if selector:
            sizes = selector.list_sizes_in_range(low, high)
            if size := selector.select_next_size(sizes):
                size_params = size.to_params()
            elif self._prefers_accuracy:
                # A smaller model would be less accurate, so only the recipe is left to explore.
                size = selector.select_most_accurate_size(sizes)
                return self._get_next_recipe_params(history) | size.to_params()
        else:
            min_feasible_ratio = max((shape.get_min_ratio(activations[0]) for shape in shapes), default=0)
            ratio = self._select_ratio(history, recipe_key, target_drops, min_feasible_ratio)
            if ratio is not None:
                size_params = {"ratio": ratio}

        if size_params is None:
            return self._get_unguided_params(history)
        if not self._should_explore(history, recipe_key):
            return best_params | size_params
        if incumbent:
            size_params = {name: best_params[name] for name in size_params}
        return self._get_next_recipe_params(history) | size_params

    @override
    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        return self._tpe_sampler.sample_independent(study, trial, param_name, param_distribution)

    @override
    def reseed_rng(self) -> None:
        self._tpe_sampler.reseed_rng()

    @property
    def _prefers_accuracy(self) -> bool:
        return self._limits.get_preference() == "accuracy"

    def _find_incumbent(self, history: History, target_drop: float) -> Observation | None:
        trials = [trial for trial in history.trials if trial.log_latency_ratio is not None]
        if self._prefers_accuracy:
            trials = [trial for trial in trials if trial.is_within_limits(math.inf)]
            return min(trials, key=lambda trial: trial.map_drop or 0, default=None)
        trials = [trial for trial in trials if trial.is_within_limits(target_drop)]
        return min(trials, key=lambda trial: trial.log_latency_ratio or 0, default=None)

    def _get_unguided_params(self, history: History) -> SearchParams:
        """Return the parameters of a trial whose size is not selected. TPE samples those that are omitted."""
        if not history.trials:
            return self._space.get_default_params(self._startup_trial_count)
        return self._get_exploration_params(history, len(history.trials), self._startup_trial_count)

    def _get_listed_ratio_params(self, history: History, selector: SizeSelector | None) -> SearchParams:
        """Cycle through the ratios that the user listed, each at its most promising input shape."""
        params = self._get_unguided_params(history)
        if selector and "ratio" in params:
            sizes = selector.list_sizes_at_ratio(params["ratio"])
            size = selector.select_next_size(sizes) or selector.select_most_accurate_size(sizes)
            params |= size.to_params()
        return params

    def _get_next_recipe_params(self, history: History) -> SearchParams:
        # The first recipe is the default one, not an exploration.
        recipe_keys = {trial.configuration.recipe_key for trial in history.trials + history.priors}
        exploration_count = math.ceil(self._startup_trial_count / self._exploration_interval)
        return self._get_exploration_params(history, len(recipe_keys) - 1, exploration_count)

    def _should_explore(self, history: History, recipe_key: SettingsKey) -> bool:
        trial_number = len(history.trials) + 1
        # An earlier sweep has explored the recipes, so the first trials after it only adjust the size.
        is_adjusting = bool(history.priors) and trial_number <= self._exploration_interval
        if trial_number % self._exploration_interval == 0 and not is_adjusting:
            return True
        recipe_trials = [trial for trial in history.trials if trial.configuration.recipe_key == recipe_key]
        running_count = sum(trial.is_running for trial in recipe_trials)
        if running_count >= self._max_concurrent_bisections:
            return True
        # Another trial with this recipe would be idle until a running one has trained their sparse model.
        has_sparse_stage = bool(dict(recipe_key)["sparsity"])
        is_sparse_stage_done = any(trial.ratio_reached is not None for trial in recipe_trials)
        return has_sparse_stage and running_count > 0 and not is_sparse_stage_done

    def _get_exploration_params(self, history: History, index: int, count: int) -> SearchParams:
        """Return startup point `index` if it is below `count`, and an untried choice wherever one remains."""
        params = {}
        if index < count:
            params = self._space.get_startup_params(index, count)
        prior_keys = (trial.configuration.key for trial in history.priors)
        tried_items = frozenset().union(*history.collect_keys(), *prior_keys)
        # The unpruned model has been evaluated at every input shape.
        for name in self._space.distributions.keys() - {"imgsz"}:
            untried = [
                choice for choice in self._space.get_choices(name) if (name, choice) not in tried_items
            ]
            if untried and params.get(name) not in untried:
                params[name] = untried[0]
        return params

    def _select_ratio(
        self,
        history: History,
        recipe_key: SettingsKey,
        target_drops: Mapping[float, float],
        min_feasible_ratio: float,
    ) -> float | None:
        """Return the next ratio for the recipe, or None if there is no interval to bisect."""
        low, high = self._get_ratio_bounds(history, recipe_key)
        observations = []
        for trial in history.trials:
            ratio = trial.configuration.ratio
            has_recipe = trial.configuration.recipe_key == recipe_key
            if (saturated_ratio := self._get_saturated_ratio(trial)) is not None:
                ratio = saturated_ratio
            # A trial that was stopped by a limit has no accuracy, so its interval stays open.
            if trial.map_drop is not None or trial.is_running or ratio > min_feasible_ratio:
                map_drop = _get_effective_drop(trial, target_drops)
                observations.append(
                    RatioObservation(ratio=ratio, map_drop=map_drop, is_informative=has_recipe)
                )

        min_feasible_ratio = min(min_feasible_ratio, high)
        target_drop = next(iter(target_drops))
        priority_ratios = []
        if min_feasible_ratio > low:
            priority_ratios.append(min_feasible_ratio)
        for draft in history.drafts:
            map_drop = _get_effective_drop(draft, target_drops)
            assert map_drop is not None
            ratio = draft.configuration.ratio
            has_recipe = draft.configuration.recipe_key == recipe_key
            is_conclusive = map_drop > target_drop + self._max_draft_map_deficit
            observations.append(
                RatioObservation(ratio=ratio, map_drop=map_drop, is_informative=has_recipe and is_conclusive)
            )
            is_near_miss = map_drop > target_drop and not is_conclusive
            if has_recipe and is_near_miss and min_feasible_ratio < ratio <= high:
                priority_ratios.append(ratio)

        for ratio in priority_ratios:
            if is_unexplored(ratio, observations, target_drop, self._min_interval):
                return ratio
        low = max(low, min_feasible_ratio)
        return bisect_ratio(observations, low, high, target_drops, self._min_interval)

    def _get_ratio_bounds(self, history: History, recipe_key: SettingsKey) -> tuple[float, float]:
        """Return the range of `ratio`, up to the highest ratio that the recipe can reach."""
        assert self._space.ratio_bounds
        low, high = self._space.ratio_bounds
        for trial in history.trials:
            saturated_ratio = self._get_saturated_ratio(trial)
            if saturated_ratio is not None and trial.configuration.recipe_key == recipe_key:
                high = min(high, saturated_ratio)
        return low, max(low, high)

    def _get_saturated_ratio(self, trial: Observation) -> float | None:
        """Return the ratio that a complete trial reached, if a higher request would give the same model."""
        if trial.map_drop is None or trial.ratio_reached is None:
            return None
        if 1 - trial.ratio_reached > self._max_size_overshoot * (1 - trial.configuration.ratio):
            return trial.ratio_reached
        return None


def _get_effective_drop(trial: Observation, target_drops: Mapping[float, float]) -> float | None:
    """Return the trial's drop, or one that just misses every target if it violates a class limit."""
    if trial.map_drop is None or trial.meets_class_limits:
        return trial.map_drop
    return max(trial.map_drop, math.nextafter(max(target_drops), math.inf))
