"""The schema of a sweep file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PrivateAttr, field_validator, model_validator

from slimcore.config import duration
from slimcore.config.base import EntryError, SettingError, Settings
from slimcore.config.stage_settings import (
    FinetuneSettings,
    FitSettings,
    PruneSettings,
    SparseSettings,
    TrainSettings,
)
from slimcore.image_size import ImageSizeSetting
from slimcore.latency.target import HOST_TARGET_NAME, Target
from slimcore.profiles import PROFILES, Profile
from sweeps.config.loader import ConfigLoader, attach_setting_key, attach_source_location
from sweeps.config.search_space import (
    ACCURACY_RATIO_RANGE,
    DEFAULT_SEARCH,
    SEARCHABLE_SECTIONS,
    check_dimension,
    get_bounds_or_choices,
)
from tracking.limits import Limits
from tracking.mlflow_backend.names import validate_model_name
from tracking.mlflow_backend.uri import check_uri, redact_uri
from tracking.records import Objective, SettingValue

SamplerName = Literal["default", "tpe", "gp", "nsga2", "random"]


class ResourceSettings(Settings):
    """The resources of one trial, and the number of concurrent trials."""

    cpus: int | None = Field(None, ge=1)
    """Cores per trial. By default a node's cores per GPU, or a quarter of a node without GPUs."""
    gpus: Annotated[float, Field(ge=0, le=1)] | Literal["auto"] | None = None
    """GPUs per trial, from 0 to 1; by default 1 if any exist. `auto` packs trials by memory and cores."""
    parallel: int | None = Field(None, ge=1)
    """Maximum concurrent trials. If `cpus` and `gpus` are also set, the sweep waits for autoscaling."""


class TrackingSettings(Settings):
    """The MLflow tracking store, experiment and registered model."""

    uri: str | None = None
    """An MLflow server, or `sqlite:///FILE`. By default `MLFLOW_TRACKING_URI`, or a local `mlflow.db`."""
    experiment: str | None = Field(None, min_length=1, max_length=256, coerce_numbers_to_str=True)
    """The experiment's name. By default the name of the sweep's directory."""
    registered_model: str | None = Field(None, coerce_numbers_to_str=True)
    """The registry name of this sweep's releases, which other sweeps can share. By default its own name."""
    _is_uri_from_environment: bool = PrivateAttr(default=False)

    _validate_registered_model = field_validator("registered_model")(validate_model_name)

    @property
    def is_uri_from_environment(self) -> bool:
        return self._is_uri_from_environment

    def with_environment_uri(self, uri: str) -> Self:
        """Return a copy with the value of `MLFLOW_TRACKING_URI`, which a stored sweep file omits."""
        settings = self.model_copy(update={"uri": uri})
        settings._is_uri_from_environment = True
        return settings


class SweepSettings(Settings):
    """Relative paths in a sweep file are relative to that file."""

    model: str = Field(min_length=1)
    """A `.pt` checkpoint, or an architecture YAML, which is trained first. It may be on S3."""
    data: str = Field(min_length=1)
    """The dataset's YAML, or a classification dataset's directory. It may be on S3."""
    references: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """Other checkpoints for this dataset, to evaluate and benchmark for comparison. They may be on S3."""
    trust_model: bool = False
    """Allow the checkpoint to execute code when it is loaded. Custom modules require this."""
    imgsz: ImageSizeSetting | None = None
    """The input size: `[height, width]`, or one number for a square. If omitted, it is searched."""
    warm_start: str | None = Field(None, min_length=1, coerce_numbers_to_str=True)
    """An earlier sweep's directory. Its trials guide the search, and the default trial count is a third."""
    trials: int | None = Field(None, ge=1)
    """The trial count. By default 4 per concurrent trial and at least 10, or with `time` all that fit."""
    time: str | None = Field(None, coerce_numbers_to_str=True)
    """The time budget of each run of the command, such as `2h` or `1h30m`."""
    drafts: int | None = Field(None, ge=0)
    """Initial trials with a quarter of the fine-tuning epochs. By default up to 2, unless you set those."""
    extend_pick: bool | None = None
    """The last trial fine-tunes the likely pick again. By default on, unless you set `finetune.epochs`."""
    limits: Limits = Limits()
    min_baseline_score: float | None = Field(None, ge=0, le=1)
    """The sweep stops if the base model's val score is lower. By default half its recorded score, or 0.02."""
    objectives: tuple[Objective, ...] = ("map50_95", "latency_ms")
    """The objectives of the search and the Pareto front. `params` and `gflops` can be added."""
    search: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)
    """`imgsz`, and settings of `sparse` and `prune`. Each is a value, a list of choices, or `low`/`high`."""
    sampler: SamplerName = "default"
    """The Optuna sampler. `default` targets the limits, and the others are Optuna's own."""
    base: FitSettings = FitSettings()
    """Training from scratch, if `model` is an architecture."""
    sparse: SparseSettings = SparseSettings()
    prune: PruneSettings = PruneSettings(measure="latency")
    """In a sweep, `measure` is `latency` by default, or `flops` if the first target is an accelerator or
    has `runtime: command`.
    """
    finetune: FinetuneSettings = FinetuneSettings()
    stop_early: bool = True
    """Stop a trial early if it is no faster than the baseline, or is dominated during fine-tuning."""
    keep_intermediates: bool = False
    """Keep every trial's sparse model, and its pruned model from before fine-tuning."""
    train: TrainSettings = TrainSettings()
    resources: ResourceSettings = ResourceSettings()
    targets: dict[str, Target] = Field({HOST_TARGET_NAME: Target()}, min_length=1)
    """The latency targets, by name. Latency on the first is the objective."""
    tracking: TrackingSettings = TrackingSettings()

    @field_validator("time")
    @classmethod
    def _validate_time(cls, time: str | None) -> str | None:
        if time is not None:
            duration.parse_duration(time)
        return time

    @field_validator("objectives")
    @classmethod
    def _add_required_objectives(cls, objectives: tuple[Objective, ...]) -> tuple[Objective, ...]:
        return tuple(dict.fromkeys(("map50_95", "latency_ms", *objectives)))

    @field_validator("search", mode="before")
    @classmethod
    def _check_dimensions(cls, search: Any) -> Any:
        if not isinstance(search, Mapping):
            return {} if search is None else search
        return {name: check_dimension(str(name), dimension) for name, dimension in search.items()}

    @model_validator(mode="before")
    @classmethod
    def _apply_default_measure(cls, values: Any) -> Any:
        targets, prune = values.get("targets") or {}, values.get("prune")
        if not isinstance(targets, Mapping) or not isinstance(prune, Mapping | None):
            return values
        try:
            first_target = Target.parse(next(iter(targets.values()), {}))
        except SettingError:
            # The error is reported with its key path when `targets` is validated.
            return values
        return values | {"prune": {"measure": get_default_measure(first_target), **(prune or {})}}

    @field_validator("sparse", "prune", mode="before")
    @classmethod
    def _reject_search_values(cls, section: Any) -> Any:
        if not isinstance(section, Mapping):
            return section
        for name, value in section.items():
            if name in SEARCHABLE_SECTIONS and isinstance(value, list | Mapping):
                raise EntryError(
                    f"`{name}` takes one value here. A list or a range goes under `search`.", name
                )
        return section

    @model_validator(mode="after")
    def _reject_duplicate_settings(self) -> Self:
        for name in self.search.keys() & SEARCHABLE_SECTIONS.keys():
            section = SEARCHABLE_SECTIONS[name]
            if name in getattr(self, section).model_fields_set:
                message = f"`{name}` is under both `search` and `{section}`. Keep one of them."
                raise EntryError(message, section, name)
        return self

    @model_validator(mode="after")
    def _reject_profile_conflicts(self) -> Self:
        for profile in self.list_profiles():
            for name, dimension in self.get_search_dimensions().items():
                if conflict := profile.describe_conflict(name, get_bounds_or_choices(dimension)):
                    raise EntryError(conflict, "search" if name in self.search else "prune", name)
        return self

    @property
    def has_ratio_range(self) -> bool:
        """Whether `ratio` is searched between two bounds, instead of being a value or a list."""
        return isinstance(self.get_search_dimensions()["ratio"], dict)

    @property
    def has_guided_size_search(self) -> bool:
        """Whether the sampler selects each trial's size from the drops of earlier trials and drafts."""
        return self.sampler == "default" and self.has_ratio_range

    def list_profiles(self) -> list[Profile]:
        """Return the targets' profiles. Every model is measured on every target, so all of them apply."""
        names = dict.fromkeys(target.profile for target in self.targets.values())
        return [PROFILES[name] for name in names if name != "none"]

    def get_search_dimensions(self) -> dict[str, Any]:
        """Return the value, choices or range of every setting that a trial records."""
        explicit = self.sparse.model_dump(exclude_unset=True) | self.prune.model_dump(exclude_unset=True)
        fixed = {name: explicit[name] for name in DEFAULT_SEARCH if explicit.get(name) is not None}
        if self.prune.activation != "keep":
            fixed["activation"] = self.prune.activation
        defaults = DEFAULT_SEARCH
        if self.limits.get_preference() == "accuracy":
            defaults = defaults | {"ratio": ACCURACY_RATIO_RANGE}
        for profile in self.list_profiles():
            defaults = defaults | {name: values[0] for name, values in profile.allowed_values.items()}
        return defaults | fixed | self.search

    def resolve_trial_settings(
        self, values: Mapping[str, SettingValue]
    ) -> tuple[SparseSettings, PruneSettings]:
        """Return the `sparse` and `prune` settings, overridden by a trial's `values`."""
        sections = {"sparse": self.sparse.model_dump(), "prune": self.prune.model_dump()}
        for name, value in values.items():
            if name in SEARCHABLE_SECTIONS:
                sections[SEARCHABLE_SECTIONS[name]][name] = value
        return SparseSettings.parse(sections["sparse"]), PruneSettings.parse(sections["prune"])

    def to_config_dict(self) -> dict[str, Any]:
        """Return the contents of an equivalent sweep file, with the tracking password redacted."""
        search = self.get_search_dimensions()
        values = self.model_dump(mode="json", exclude={"sparse": set(search), "prune": set(search)})
        uri = None if self.tracking.is_uri_from_environment else self.tracking.uri
        values["tracking"]["uri"] = uri and redact_uri(uri)
        return values | {"search": search, "limits": self.limits.model_dump(exclude_unset=True)}


def get_default_settings() -> dict[str, Any]:
    """Return every setting's default, in the form of `SweepRecord.settings`."""
    return SweepSettings.model_construct(model="", data="").model_dump(mode="json")


def get_default_measure(first_target: Target) -> str:
    """Return the default of `prune.measure` in a sweep."""
    return "latency" if first_target.has_additive_latency else "flops"


def read_settings(file: str | Path | None, overrides: Mapping[str, Any]) -> SweepSettings:
    """Load and validate a sweep's settings.

    Args:
        file: The sweep file, if there is one.
        overrides: Values by dotted key, such as `finetune.epochs`. They take precedence over the file.

    Raises:
        SlimError: If the file is unreadable, or a setting is missing or invalid.
    """
    with attach_source_location(file, overrides):
        return _validate_settings(ConfigLoader(file, overrides).load_values())


def _validate_settings(values: dict[str, Any]) -> SweepSettings:
    # An unknown key is reported first, since it may be a misspelling of the missing one.
    if values.keys() <= SweepSettings.model_fields.keys():
        for name in ("model", "data"):
            if name not in values:
                message = f"No {name} was given. Add --{name}, or a sweep file with `{name}:`."
                raise SettingError(message, [name])
    settings = SweepSettings.parse(values)
    if settings.tracking.uri:
        with attach_setting_key("tracking", "uri"):
            check_uri(settings.tracking.uri)
    return settings
