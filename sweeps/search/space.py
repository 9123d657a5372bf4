"""The search space as Optuna distributions, and the conversion between parameters and trial settings."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from sweeps.config.search_space import AUTO, DEFAULT_SEARCH, get_bounds_or_choices
from tracking.records import SettingValue

SPARSITY_STRENGTHS = (0.0, 0.6, 0.8, 1.0)
"""The levels of `sparsity: auto`: the fraction of the median γ that the penalty alone would remove."""

DEFAULT_CHANNEL_BLOCK = 16
SIZE_PARAM_NAMES = ("ratio", "imgsz", "activation")
"""The parameters that determine a model's size and latency. The others are its recipe."""
PRIOR_RELU_LOG_SPEEDUP = math.log(1.2)
"""What `activation: relu` is assumed to gain at an equal ratio, until a trial with it has been measured."""

SearchParams = dict[str, Any]


class SearchSpace:
    """The distribution of every setting that a trial records.

    Parameters equal settings, except that floats are not yet rounded, and that with `sparsity: auto` the
    parameter `sparsity` is an index into `SPARSITY_STRENGTHS`.

    Args:
        dimensions: The result of `SweepSettings.get_search_dimensions`.
        compute_full_strength_sparsity: Returns, for a schedule, the coefficient of strength 1.
        channel_block: How many channels the target computes at once, if that was measured.
    """

    def __init__(
        self,
        dimensions: Mapping[str, Any],
        compute_full_strength_sparsity: Callable[[Any], float],
        channel_block: int | None = None,
    ) -> None:
        self._channel_block = channel_block or DEFAULT_CHANNEL_BLOCK
        self._sparsity_grids: dict[str, list[float]] = {}
        if dimensions["sparsity"] == AUTO:
            # Each schedule has its own grid, so that schedules are compared at equal total strength.
            for schedule in get_bounds_or_choices(dimensions["schedule"]):
                coefficient = compute_full_strength_sparsity(schedule)
                self._sparsity_grids[schedule] = [
                    float(f"{strength * coefficient:.3g}") for strength in SPARSITY_STRENGTHS
                ]
        self.distributions = {
            name: _create_distribution(name, dimension) for name, dimension in dimensions.items()
        }

    @property
    def ratio_bounds(self) -> tuple[float, float] | None:
        """The lowest and highest `ratio`, or None unless it is a range."""
        distribution = self.distributions["ratio"]
        if isinstance(distribution, FloatDistribution):
            return distribution.low, distribution.high
        return None

    @property
    def shapes(self) -> tuple[str, ...]:
        """The choices of `imgsz`, which are none if the input shape is fixed."""
        return self.get_choices("imgsz") if "imgsz" in self.distributions else ()

    @property
    def activations(self) -> tuple[str | None, ...]:
        """The choices of `activation`, or only None if trials do not record it."""
        return self.get_choices("activation") if "activation" in self.distributions else (None,)

    @property
    def max_ratio(self) -> float:
        return max(self.ratio_bounds or self.get_choices("ratio"))

    def to_settings(self, params: SearchParams) -> dict[str, SettingValue]:
        """Convert parameters to the settings that a trial runs with."""
        settings = {
            name: _round_param(params[name], distribution)
            for name, distribution in self.distributions.items()
        }
        if self._sparsity_grids:
            settings["sparsity"] = self._sparsity_grids[params["schedule"]][params["sparsity"]]
        return settings

    def to_params(self, settings: Mapping[str, SettingValue]) -> SearchParams | None:
        """Convert a trial's settings to parameters, or return None if they lie outside this space."""
        if not settings.keys() >= self.distributions.keys():
            return None
        params: SearchParams = {name: settings[name] for name in self.distributions}
        if self._sparsity_grids:
            grid = self._sparsity_grids.get(params["schedule"], [])
            if params["sparsity"] not in grid:
                return None
            params["sparsity"] = grid.index(params["sparsity"])
        if all(_contains_value(self.distributions[name], value) for name, value in params.items()):
            return params
        return None

    def find_nearest_params(self, settings: Mapping[str, SettingValue]) -> SearchParams:
        """Return the point of this space that is closest to `settings`, which may come from another space."""
        params = self.get_default_params()
        for name, distribution in self.distributions.items():
            if name in settings and not (name == "sparsity" and self._sparsity_grids):
                params[name] = _find_nearest_value(distribution, settings[name], default=params[name])
        if self._sparsity_grids and "sparsity" in settings:
            # Any sparsity above 0 keeps its sparse stage, although the grid depends on the dataset.
            grid, sparsity = self._sparsity_grids[params["schedule"]], float(settings["sparsity"])
            indices = range(1, len(grid)) if sparsity else [0]
            params["sparsity"] = min(indices, key=lambda index: abs(grid[index] - sparsity))
        return params

    def get_choices(self, name: str) -> tuple[Any, ...]:
        """Return the choices of the parameter `name`, or an empty tuple if it is a range."""
        distribution = self.distributions[name]
        if isinstance(distribution, CategoricalDistribution):
            return tuple(distribution.choices)
        return ()

    def get_default_params(self, startup_trial_count: int = 1) -> SearchParams:
        """Return the first startup trial's parameters, with each default that this space contains."""
        params = self.get_startup_params(0, startup_trial_count)
        defaults = DEFAULT_SEARCH | {"align": self._channel_block, "schedule": "linear"}
        if "activation" in self.distributions:
            defaults["activation"] = "keep"
        for name, default in defaults.items():
            if default in self.get_choices(name):
                params[name] = default
        if self._sparsity_grids:
            # Fisher importance needs no sparse training. A threshold on γ does.
            params["sparsity"] = SPARSITY_STRENGTHS.index(0.0 if params["criterion"] == "fisher" else 0.8)
        return params

    def get_startup_params(self, index: int, count: int) -> SearchParams:
        """Return point `index` of `count`, which step through every range and cycle through every choice."""
        params: SearchParams = {}
        for name, distribution in self.distributions.items():
            if name == "sparsity" and self._sparsity_grids:
                params[name] = 1 + index % (len(SPARSITY_STRENGTHS) - 1)
            elif isinstance(distribution, CategoricalDistribution):
                params[name] = distribution.choices[index % len(distribution.choices)]
            else:
                params[name] = _interpolate_param(distribution, (index + 0.5) / count)
        return params


def _create_distribution(name: str, dimension: Any) -> BaseDistribution:
    if name == "sparsity" and dimension == AUTO:
        return IntDistribution(0, len(SPARSITY_STRENGTHS) - 1)
    if not isinstance(dimension, dict):
        return CategoricalDistribution(get_bounds_or_choices(dimension))
    if isinstance(dimension["low"], int):
        return IntDistribution(**dimension)
    return FloatDistribution(**dimension, log=name == "sparsity" and dimension["low"] > 0)


def _contains_value(distribution: Any, value: Any) -> bool:
    if isinstance(distribution, CategoricalDistribution):
        return value in distribution.choices
    return isinstance(value, int | float) and distribution.low <= value <= distribution.high


def _find_nearest_value(distribution: Any, value: SettingValue, *, default: Any) -> Any:
    if _contains_value(distribution, value):
        return value
    if isinstance(value, str):
        return default
    if isinstance(distribution, CategoricalDistribution):
        choices: Any = distribution.choices
        return min(choices, key=lambda choice: abs(choice - value))
    return min(distribution.high, max(distribution.low, value))


def _interpolate_param(distribution: Any, fraction: float) -> float:
    if distribution.log:
        return distribution.low * math.pow(distribution.high / distribution.low, fraction)
    value = distribution.low + fraction * (distribution.high - distribution.low)
    return round(value) if isinstance(distribution, IntDistribution) else value


def _round_param(value: Any, distribution: BaseDistribution) -> Any:
    """Round a float to three significant digits, or a coefficient to two so that trials share its stage."""
    if not isinstance(distribution, FloatDistribution):
        return value
    digit_count = 2 if distribution.log else 3
    return min(distribution.high, max(distribution.low, float(f"{value:.{digit_count}g}")))
