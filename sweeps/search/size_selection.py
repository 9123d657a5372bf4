"""Selects a trial's input shape, activation and pruning ratio, by expected improvement under `DropModel`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr

from sweeps.search.bisection import to_log_compression, to_ratio
from sweeps.search.drop_model import (
    DropModel,
    DropObservation,
    FloatArray,
    ObservationType,
    SizePoint,
    estimate_pass_probabilities,
)
from sweeps.search.history import History, Observation, SettingsKey, ShapeObservation
from sweeps.search.space import PRIOR_RELU_LOG_SPEEDUP, SearchParams

RATIO_GRID_SIZE = 48
SEED_NOISE = 0.08
"""The loss's noise in the expected improvement. It is low, so that no trial is spent on a lucky seed."""
MIN_EXPECTED_SPEEDUP = 0.01
"""The expected gain in log latency below which a trial is better spent on the other settings."""
MIN_EXPECTED_LOSS_REDUCTION = 0.03
"""The same for accuracy, in the units of `DropModel`."""
RELU_PRIOR_WEIGHT = 0.1
"""The weight of `PRIOR_RELU_LOG_SPEEDUP` in trials. It is low, since the gain depends on the target."""
MAX_OBSERVATIONS = 100
"""Only the latest trials are modelled, which bounds the time of a suggestion."""


@dataclass(frozen=True)
class Size:
    """The settings that determine a trial's latency."""

    shape: ShapeObservation
    ratio: float
    activation: str | None = None

    @property
    def point(self) -> SizePoint:
        return SizePoint(
            compression=to_log_compression(self.ratio),
            log_downscale=self.shape.log_downscale,
            unpruned_drop=self.shape.map_drop,
            has_relu=self.activation == "relu",
        )

    @property
    def min_ratio(self) -> float:
        """The lowest ratio at this shape and activation that is predicted to meet the limits."""
        return self.shape.get_min_ratio(self.activation)

    def to_params(self) -> SearchParams:
        """Return `ratio`, and `imgsz` and `activation` if trials record them."""
        params = {"ratio": self.ratio, "imgsz": self.shape.imgsz, "activation": self.activation}
        return {name: value for name, value in params.items() if value is not None}


class SizeSelector:
    """Ranks sizes for the next trial. Latency follows from the size, so only accuracy is uncertain.

    Args:
        history: The sweep's trials, and those of an earlier sweep.
        shapes: The unpruned model's result at each input shape. There must be at least one.
        recipe_key: The other settings of the next trial.
        activations: The value of `SearchSpace.activations`.
        drop_unit: A typical target drop.
        target_drops: Weights by target mAP drop, primary first. Empty to maximize accuracy instead.
        min_interval: Sizes of one shape within this distance in log compression are not both tried.
        seed: The seed of the particles.
    """

    def __init__(
        self,
        history: History,
        shapes: Sequence[ShapeObservation],
        recipe_key: SettingsKey,
        *,
        activations: Sequence[str | None],
        drop_unit: float,
        target_drops: Mapping[float, float],
        min_interval: float,
        seed: int | None,
    ) -> None:
        self._shapes = {shape.imgsz: shape for shape in shapes}
        self._unpruned_sizes = [Size(shape, 0, activation) for shape in shapes for activation in activations]
        self._recipe_key = recipe_key
        self._target_drops = target_drops
        self._min_interval = min_interval
        self._generator = np.random.default_rng(seed)
        self._trials = self._select_modelled(history.trials)
        self._drafts = self._select_modelled(history.drafts)
        self._priors = self._select_modelled(history.priors)
        self._results = [trial for trial in self._trials + self._drafts if trial.map_drop is not None]
        self._running_sizes = [
            self._get_size(trial) for trial in self._trials if trial.is_running and self._has_recipe(trial)
        ]
        observations = [
            *self._list_drop_observations(self._trials + self._drafts, is_prior=False),
            *self._list_drop_observations(self._priors, is_prior=True),
        ]
        self._model = DropModel(observations, drop_unit, self._generator)
        self._pruning_efficiency, self._relu_log_speedup = self._fit_speedup_model()

    def list_sizes_in_range(self, low: float, high: float) -> list[Size]:
        """Return a grid of ratios at each shape, from the lowest that is predicted to meet the limits."""
        sizes = []
        for size in self._unpruned_sizes:
            if size.min_ratio <= high:
                bounds = to_log_compression(max(low, size.min_ratio)), to_log_compression(high)
                grid = np.linspace(*bounds, RATIO_GRID_SIZE)
                sizes += [replace(size, ratio=min(high, max(low, to_ratio(position)))) for position in grid]
        return self._prefer_untried_activation(sizes) or self.list_sizes_at_ratio(high)

    def list_sizes_at_ratio(self, ratio: float) -> list[Size]:
        """Return `ratio` at each shape that is predicted to meet the limits, or else at the closest."""
        sizes = [size for size in self._unpruned_sizes if size.min_ratio <= ratio]
        closest_size = min(self._unpruned_sizes, key=lambda size: size.min_ratio)
        return self._prefer_untried_activation(
            [replace(size, ratio=ratio) for size in sizes or [closest_size]]
        )

    def select_next_size(self, sizes: Sequence[Size]) -> Size | None:
        """Return the untried size with the largest expected improvement, or None if it is negligible."""
        sizes = [size for size in sizes if not self._is_tried(size)]
        if not sizes:
            return None
        pass_probabilities = self._estimate_pass_probabilities(sizes)
        if self._target_drops:
            gains = pass_probabilities * self._compute_expected_speedups(sizes)
            if gains.max() >= MIN_EXPECTED_SPEEDUP:
                return sizes[int(gains.argmax())]
            if any(trial.is_within_limits(max(self._target_drops)) for trial in self._results):
                return None
        # If no size is likely to meet a target drop, the most accurate one comes closest.
        gains = pass_probabilities * self._compute_expected_loss_reductions(sizes)
        return sizes[int(gains.argmax())] if gains.max() >= MIN_EXPECTED_LOSS_REDUCTION else None

    def select_most_accurate_size(self, sizes: Sequence[Size]) -> Size:
        """Return the size with the lowest expected drop, whether or not it has been tried."""
        return sizes[int(self._predict_losses(sizes).mean(axis=0).argmin())]

    def _prefer_untried_activation(self, sizes: list[Size]) -> list[Size]:
        """Give each activation one full trial, counting the priors, so that none is rejected unmeasured."""
        full_trials = [trial for trial in self._trials + self._priors if not trial.is_draft]
        tried_activations = {trial.configuration.activation for trial in full_trials}
        return [size for size in sizes if size.activation not in tried_activations] or sizes

    def _compute_expected_speedups(self, sizes: Sequence[Size]) -> FloatArray:
        """Return each size's expected gain in log latency, as a weighted sum over the target drops."""
        losses, speedups = self._predict_losses(sizes), self._predict_log_speedups(sizes)
        running_losses = self._predict_losses(self._running_sizes)
        running_losses += self._generator.normal(0, SEED_NOISE, running_losses.shape)
        running_speedups = self._predict_log_speedups(self._running_sizes)
        gains = np.zeros(len(sizes))
        for target_drop, weight in self._target_drops.items():
            max_loss = self._model.to_loss(target_drop)
            # Each particle decides which of the running trials will meet the target.
            best_speedups = np.where(running_losses <= max_loss, running_speedups, 0).max(
                axis=1, keepdims=True, initial=self._get_best_log_speedup(target_drop)
            )
            improvements = np.maximum(speedups - best_speedups, 0)
            gains += weight * (ndtr((max_loss - losses) / SEED_NOISE) * improvements).mean(axis=0)
        return gains

    def _get_best_log_speedup(self, target_drop: float) -> float:
        sizes = [self._get_size(trial) for trial in self._results if trial.is_within_limits(target_drop)]
        for shape in self._shapes.values():
            if shape.meets_limits and shape.map_drop <= target_drop:
                sizes.append(Size(shape, 0))
        return self._predict_log_speedups(sizes).max(initial=0)

    def _compute_expected_loss_reductions(self, sizes: Sequence[Size]) -> FloatArray:
        """Compare noise-free predictions, so that a smaller model than a tried one gains nothing."""
        losses = self._predict_losses(sizes)
        tried_sizes = [self._get_size(trial) for trial in self._trials if trial.is_within_limits(math.inf)]
        tried_sizes += self._running_sizes
        if not tried_sizes:
            return losses.mean(axis=0).max() + 1 - losses.mean(axis=0)
        best_losses = self._predict_losses(tried_sizes).min(axis=1, keepdims=True)
        return np.maximum(best_losses - losses, 0).mean(axis=0)

    def _estimate_pass_probabilities(self, sizes: Sequence[Size]) -> FloatArray:
        outcomes = []
        for trial in self._results:
            # A draft or another recipe may miss a limit that a full trial of this recipe would meet.
            if trial.meets_class_limits or (self._has_recipe(trial) and not trial.is_draft):
                outcomes.append((self._get_size(trial).point, trial.meets_class_limits))
        return estimate_pass_probabilities([size.point for size in sizes], outcomes, self._generator)

    def _predict_losses(self, sizes: Sequence[Size]) -> FloatArray:
        return self._model.predict_losses([size.point for size in sizes])

    def _predict_log_speedups(self, sizes: Sequence[Size]) -> FloatArray:
        speedups = []
        for size in sizes:
            speedup = size.shape.log_speedup + self._pruning_efficiency * size.point.compression
            if size.point.has_relu:
                speedup += self._relu_log_speedup
            speedups.append(speedup)
        return np.array(speedups)

    def _fit_speedup_model(self) -> tuple[float, float]:
        """Fit the log speedup per unit of log compression, and that of ReLU, by least squares with priors."""
        gram_matrix = np.diag([1, RELU_PRIOR_WEIGHT])
        moments = gram_matrix @ [1, PRIOR_RELU_LOG_SPEEDUP]
        for trial in self._trials + self._drafts:
            if trial.ratio_reached is not None and trial.log_latency_ratio is not None:
                size = self._get_size(trial)
                features = np.array([size.point.compression, size.point.has_relu])
                gram_matrix += np.outer(features, features)
                moments += features * (-math.log(2) * trial.log_latency_ratio - size.shape.log_speedup)
        pruning_efficiency, relu_log_speedup = np.linalg.solve(gram_matrix, moments).tolist()
        return max(0.1, pruning_efficiency), relu_log_speedup

    def _list_drop_observations(
        self, trials: Sequence[Observation], *, is_prior: bool
    ) -> list[DropObservation]:
        observations = []
        for trial in trials:
            if trial.map_drop is not None:
                map_drop = trial.map_drop
                observation_type = (
                    ObservationType.EXACT if self._has_recipe(trial) else ObservationType.OTHER_RECIPE
                )
            elif trial.is_dominated and self._has_recipe(trial) and self._target_drops:
                map_drop, observation_type = next(iter(self._target_drops)), ObservationType.LOWER_BOUND
            else:
                continue
            observations.append(
                DropObservation(
                    point=self._get_size(trial).point,
                    map_drop=map_drop,
                    type=observation_type,
                    is_draft=trial.is_draft,
                    is_prior=is_prior,
                )
            )
        return observations

    def _is_tried(self, size: Size) -> bool:
        for trial in self._trials:
            configuration = trial.configuration
            is_comparable = (configuration.imgsz, configuration.activation) == (
                size.shape.imgsz,
                size.activation,
            )
            if not self._has_recipe(trial) or not is_comparable:
                continue
            distance = to_log_compression(size.ratio) - to_log_compression(configuration.ratio)
            # A model that is slightly smaller than one over a size limit may meet that limit.
            max_distance = self._min_interval if trial.meets_size_limits else 0.01
            if -self._min_interval < distance < max_distance:
                return True
        return False

    def _select_modelled(self, trials: Sequence[Observation]) -> list[Observation]:
        trials = [trial for trial in trials if trial.params and trial.configuration.imgsz in self._shapes]
        return trials[-MAX_OBSERVATIONS:]

    def _has_recipe(self, trial: Observation) -> bool:
        return trial.configuration.recipe_key == self._recipe_key

    def _get_size(self, trial: Observation) -> Size:
        ratio = trial.configuration.ratio if trial.ratio_reached is None else trial.ratio_reached
        return Size(self._shapes[trial.configuration.imgsz], ratio, trial.configuration.activation)
