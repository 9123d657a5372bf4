"""Reads a study's trials in terms of sweep settings."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from sweeps.search.space import SIZE_PARAM_NAMES, SearchParams, SearchSpace
from tracking.records import SettingValue, StopReason, drop_inactive_params

type SettingsKey = frozenset[tuple[str, SettingValue]]


@dataclass(frozen=True, kw_only=True, slots=True)
class Configuration:
    """A trial's settings, in the forms that are compared between trials. Inactive settings are omitted."""

    ratio: float
    imgsz: str | None
    """`HEIGHTxWIDTH`, or None if the input shape is not searched."""
    activation: str | None
    """None if trials do not record it."""
    key: SettingsKey
    """Equal for trials that would produce the same model."""
    recipe_key: SettingsKey
    """Equal for trials that differ only in `SIZE_PARAM_NAMES`."""

    @classmethod
    def from_settings(cls, settings: Mapping[str, SettingValue]) -> "Configuration":
        key = frozenset(drop_inactive_params(dict(settings)).items())
        imgsz, activation = settings.get("imgsz"), settings.get("activation")
        return cls(
            ratio=float(settings["ratio"]),
            imgsz=None if imgsz is None else str(imgsz),
            activation=None if activation is None else str(activation),
            key=key,
            recipe_key=frozenset(item for item in key if item[0] not in SIZE_PARAM_NAMES),
        )


@dataclass(frozen=True, kw_only=True)
class ShapeObservation:
    """What is known of the unpruned model at one input shape. The defaults describe the baseline."""

    imgsz: str | None = None
    """As in `Configuration`."""
    map_drop: float = 0
    log_speedup: float = 0
    """The natural log of the baseline's latency over this model's."""
    log_downscale: float = 0
    """The natural log of the baseline's longer side over this shape's."""
    meets_limits: bool = True
    """Whether it meets every limit other than `max_map_drop`."""
    min_ratio: float = 0
    """The lowest pruning ratio at this shape that is predicted to meet the size and latency limits."""
    relu_min_ratio: float = 0
    """The same for a trial with `activation: relu`."""

    def get_min_ratio(self, activation: str | None) -> float:
        """Return the lowest ratio for a trial with the setting `activation`."""
        return self.relu_min_ratio if activation == "relu" else self.min_ratio


@dataclass(kw_only=True, slots=True)
class Observation:
    """What is known of one trial."""

    configuration: Configuration
    params: SearchParams | None = None
    """None for a trial outside the search space."""
    is_running: bool = False
    ratio_reached: float | None = None
    """None until its model is pruned."""
    map_drop: float | None = None
    """None unless it is complete."""
    log_latency_ratio: float | None = None
    is_draft: bool = False
    is_dominated: bool = False
    """Whether it was stopped at a rung."""
    meets_size_limits: bool = True
    meets_class_limits: bool = True
    """Whether it meets `min_recall`, and `max_class_drop` or the default guard."""

    def is_within_limits(self, target_drop: float) -> bool:
        """Return whether it is complete, loses at most `target_drop`, and meets every other limit."""
        if self.map_drop is None:
            return False
        return self.map_drop <= target_drop and self.meets_size_limits and self.meets_class_limits


@dataclass(frozen=True, kw_only=True)
class History:
    """A snapshot of the trials of a sweep."""

    trials: list[Observation]
    """All but the finished drafts, whose settings may be proposed again for a full fine-tune."""
    drafts: list[Observation]
    """The complete drafts."""
    priors: list[Observation]
    """The complete trials of an earlier sweep. They are not results, and their settings may be proposed."""

    def collect_keys(self) -> set[SettingsKey]:
        """Return the keys of the settings that must not be proposed again."""
        return {trial.configuration.key for trial in self.trials}


class HistoryReader:
    """Builds a `History` from a study whose trials have the user attributes that `SweepSearch` sets.

    Args:
        space: The search space of the study.
        excluded_settings: The settings of previous trials that lie outside `space`, and so are not in the
            study.
    """

    def __init__(
        self, space: SearchSpace, excluded_settings: Iterable[Mapping[str, SettingValue]] = ()
    ) -> None:
        self._space = space
        self._excluded_trials = [
            Observation(configuration=Configuration.from_settings(settings)) for settings in excluded_settings
        ]
        self._configuration_cache: dict[tuple[tuple[str, Any], ...], Configuration] = {}

    def read_history(self, study: optuna.Study) -> History:
        """Return the trials of `study`, except one whose parameters are still being sampled."""
        history = History(trials=list(self._excluded_trials), drafts=[], priors=[])
        for trial in study.get_trials(deepcopy=False):
            if len(trial.params) < len(self._space.distributions):
                continue
            observation = self.create_observation(trial)
            if trial.user_attrs.get("is_prior"):
                history.priors.append(observation)
            elif observation.is_running or not observation.is_draft:
                history.trials.append(observation)
            elif observation.map_drop is not None:
                history.drafts.append(observation)
        return history

    def get_configuration(self, params: SearchParams) -> Configuration:
        """Return the configuration of a trial with `params`."""
        cache_key = tuple(params.items())
        if cache_key not in self._configuration_cache:
            settings = self._space.to_settings(params)
            self._configuration_cache[cache_key] = Configuration.from_settings(settings)
        return self._configuration_cache[cache_key]

    def create_observation(self, trial: FrozenTrial) -> Observation:
        """Return what is known of `trial`, which has a value for every parameter."""
        attributes = trial.user_attrs
        is_complete = attributes.get("status") == "complete"
        return Observation(
            configuration=self.get_configuration(trial.params),
            params=trial.params,
            is_running=trial.state == TrialState.RUNNING,
            ratio_reached=attributes.get("ratio_reached"),
            map_drop=attributes.get("map_drop") if is_complete else None,
            log_latency_ratio=attributes.get("log_latency_ratio"),
            is_draft=bool(attributes.get("draft_epochs")),
            is_dominated=attributes.get("stop_reason") == StopReason.DOMINATED,
            meets_size_limits=not attributes.get("size_violation_count"),
            meets_class_limits=not attributes.get("class_violation_count"),
        )
