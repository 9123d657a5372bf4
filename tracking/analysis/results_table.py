"""The results table: one row of metrics per finished trial, and their Pareto front."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import moocore
from pydantic import PrivateAttr

from slimcore.errors import SlimError
from slimcore.results import METRIC_NAMES, Result
from tracking.analysis.baseline import diagnose_baseline
from tracking.analysis.deployment import DeploymentMetrics, compute_deployment_metrics
from tracking.analysis.latency_drift import (
    format_disturbance_warning,
    get_baseline_latency,
    list_disturbed_trials,
)
from tracking.analysis.precision import (
    describe_score_precision,
    get_float_baseline_latency,
    get_target_conversion_key,
)
from tracking.analysis.result_row import ResultRow, TargetResult, build_row, list_columns, list_setting_names
from tracking.analysis.violations import is_eligible
from tracking.limits import LATENCY_FIELDS, Limits
from tracking.records import (
    BASELINE_TRIAL_ID,
    Objective,
    SweepRecord,
    TrialRecord,
    require_single_evaluator,
)
from tracking.storage.sweep_directory import SweepDirectory

if TYPE_CHECKING:
    import optuna
    import pandas as pd


@dataclass(frozen=True)
class _StudySource:
    """What a table's study needs besides its rows. It does not affect the equality of tables."""

    sweep: SweepRecord | None = field(default=None, compare=False)
    trials: Sequence[TrialRecord] = field(default=(), compare=False)


class ResultsTable(Result):
    """The results of a sweep, with latency on one target."""

    rows: tuple[ResultRow, ...]
    """One per finished trial, with the baseline first."""
    references: tuple[ResultRow, ...] = ()
    """The user's other checkpoints. They are excluded from the Pareto front and from `pick`."""
    metric: str
    """The name of the task's metric, which `map50_95` holds."""
    target: str
    limits: Limits = Limits()
    """The result of `resolve_limits` without overrides."""
    sweep_limits: Limits = Limits()
    """The limits that the user set. A latency limit that names no target applies to the first only."""
    base_deployment: DeploymentMetrics | None = None
    """The baseline's float32 metrics, from which the drops of classes and object sizes are measured."""
    baseline_error: str | None = None
    """Why the baseline's score is unusable, or None. If it is set, `pick` fails."""
    disturbed_trials: tuple[str, ...] = ()
    """The complete optimized models whose `latency_ms` is an upper bound, because load disturbed it."""
    precision_notice: str | None = None
    """Set if the scores are not those of the target's own runtime and precision."""
    float_base_latency_ms: float | None = None
    """The baseline's latency in fp32, if the target has another precision and also supports fp32."""
    _study_source: _StudySource = PrivateAttr(default_factory=_StudySource)

    @classmethod
    def build_per_target(
        cls, sweep: SweepRecord, trials: Sequence[TrialRecord], conf: float | None = None
    ) -> dict[str, "ResultsTable"]:
        """Return a table for each target, including a former target that still has measurements.

        `conf` overrides the sweep's confidence threshold.
        """
        overrides = Limits.parse({} if conf is None else {"conf": conf})
        conf = overrides.merge_defaults(sweep.limits).conf
        require_single_evaluator(trials)
        targets = dict.fromkeys([*sweep.targets, *(name for trial in trials for name in trial.timings)])
        rows = {name: _build_rows(sweep, trials, name, conf) for name in targets}
        for name, other_name in itertools.permutations(targets, 2):
            fields = {*LATENCY_FIELDS, "latency_disturbed", "pareto"}
            if get_target_conversion_key(sweep, name) != get_target_conversion_key(sweep, other_name):
                fields |= {"map50_95", "map_drop"}
            for row, other_row in zip(rows[name], rows[other_name], strict=True):
                if other_row.latency_ms is not None:
                    row.elsewhere[other_name] = TargetResult(**other_row.model_dump(include=fields))
        baseline = _find_baseline(trials)
        baseline_score, base_deployment = None, None
        if baseline and baseline.measures:
            baseline_score = baseline.measures.val.map50_95
            base_deployment = compute_deployment_metrics(baseline.measures.val, conf, sweep.objects)
        limits = {name: overrides.merge_defaults(_get_target_limits(sweep, name)) for name in targets}
        tables = {
            name: cls(
                rows=tuple(row for row in rows[name] if not row.reference),
                references=tuple(row for row in rows[name] if row.reference),
                metric=METRIC_NAMES[sweep.task],
                target=name,
                limits=limits[name].resolve_defaults(baseline_score),
                sweep_limits=limits[name],
                base_deployment=base_deployment,
                baseline_error=diagnose_baseline(sweep, baseline),
                disturbed_trials=_list_disturbed_optimized_ids(trials, name),
                precision_notice=describe_score_precision(sweep, trials, name),
                float_base_latency_ms=get_float_baseline_latency(trials, name),
            )
            for name in targets
        }
        for table in tables.values():
            table._study_source = _StudySource(sweep, tuple(trials))
        return tables

    @classmethod
    def from_records(
        cls, sweep: SweepRecord, trials: Sequence[TrialRecord], target: str | None = None
    ) -> "ResultsTable":
        """Return the table for `target`, by default the sweep's first.

        Raises:
            SlimError: If `target` is unknown, or the trials' scores come from different evaluators.
        """
        tables = cls.build_per_target(sweep, trials)
        if target and target not in tables:
            raise SlimError(f"This sweep has no target `{target}`. Its targets are: {', '.join(tables)}.")
        return tables[target or sweep.targets[0]]

    @classmethod
    def from_directory(cls, directory: SweepDirectory, target: str | None = None) -> "ResultsTable":
        """Read the records in `directory`, and call `from_records`."""
        return cls.from_records(directory.read_sweep(), directory.read_trials(), target)

    def with_conf(self, conf: float) -> "ResultsTable":
        """Return this table with `deployment` at the confidence threshold `conf`. No model is evaluated."""
        source = self._study_source
        if conf == self.limits.conf or source.sweep is None:
            return self
        return self.build_per_target(source.sweep, source.trials, conf)[self.target]

    def resolve_limits(self, overrides: Limits) -> Limits:
        """Return `overrides`, completed by the sweep's limits and then by the defaults.

        Raises:
            SettingError: A limit names an unknown target, or a class that has no objects in val.
        """
        # A number and a mapping are merged as mappings.
        fields = [
            field
            for field in LATENCY_FIELDS
            if {type(getattr(limits, f"max_{field}")) for limits in (overrides, self.sweep_limits)}
            == {float, dict}
        ]
        limits = overrides.name_latency_targets(self.target, fields).merge_defaults(
            self.sweep_limits.name_latency_targets(self.target, fields)
        )
        if sweep := self._study_source.sweep:
            # A sweep that stored no object counts has only its class names.
            class_names = [name for name, count in sweep.objects.items() if count] or sweep.class_names
            other_targets = (name for row in self.rows for name in row.elsewhere)
            limits.validate_names(class_names, dict.fromkeys([*sweep.targets, self.target, *other_targets]))
        return limits.resolve_defaults(self.base.float_map50_95 if self.base else None)

    @property
    def base(self) -> ResultRow | None:
        """The baseline's row, or None until it has finished."""
        return next((row for row in self.rows if row.is_base), None)

    @property
    def measured(self) -> list[ResultRow]:
        """The rows that have every metric, by ascending latency and then descending mAP."""
        rows = (row for row in self.rows if row.is_measured)
        return sorted(rows, key=lambda row: (row.latency_ms, -(row.map50_95 or 0)))

    @property
    def eligible_rows(self) -> list[ResultRow]:
        """The rows that `pick` selects from, in the order of `measured`."""
        return [row for row in self.measured if is_eligible(row)]

    @property
    def rows_without_latency(self) -> list[ResultRow]:
        """The complete rows with no latency on this target, which `pick` excludes."""
        return [row for row in self.rows if row.status == "complete" and row.latency_ms is None]

    @property
    def rows_violating_profile(self) -> list[ResultRow]:
        """The complete rows that the target's `profile` excludes from the Pareto front and from `pick`."""
        return [row for row in self.rows if row.status == "complete" and row.profile_violation]

    @property
    def measured_references(self) -> list[ResultRow]:
        return [row for row in self.references if row.is_measured]

    @property
    def front(self) -> list[ResultRow]:
        """The rows on the Pareto front, by ascending latency."""
        return [row for row in self.measured if row.pareto]

    @cached_property
    def study(self) -> "optuna.Study":
        """The searched trials as an in-memory Optuna study, with latency on this table's target.

        Raises:
            SlimError: If the table was not built from a sweep's records.
        """
        # Optuna takes longer to import than most commands take to run.
        from tracking.analysis.optuna_study import (
            collect_row_metrics,
            convert_record,
            create_study,
            infer_distributions,
        )

        sweep = self._study_source.sweep
        if sweep is None:
            raise SlimError("`study` requires a table returned by slimsweep. Call slimsweep.results(folder).")
        records = [record for record in self._study_source.trials if record.is_searched]
        distributions = infer_distributions([record.settings for record in records])
        limits = _get_target_limits(sweep, self.target)
        rows_by_id = {row.trial: row for row in self.rows}
        study = create_study(sweep.objectives, study_name=sweep.name)
        for record in records:
            # A running trial has no row.
            row = rows_by_id.get(record.id)
            trial = convert_record(
                record,
                params=record.settings,
                distributions=distributions,
                metrics=collect_row_metrics(row, self.base_deployment, limits),
                objectives=sweep.objectives,
                limits=limits,
            )
            study.add_trial(trial)
        return study

    def describe_disturbed_trials(self) -> str | None:
        """Return a warning that names `disturbed_trials`, or None if there are none."""
        return format_disturbance_warning(self.disturbed_trials, self.target)

    def list_columns(self) -> list[str]:
        """Return the column names of `trials.csv`, in order."""
        return list_columns((*self.rows, *self.references), list_setting_names(self.rows))

    def to_pandas(self) -> "pd.DataFrame":
        """Return the rows and the references as a data frame with the columns of `trials.csv`."""
        import pandas as pd

        flat_rows = [row.to_flat_dict() for row in (*self.rows, *self.references)]
        return pd.DataFrame(flat_rows, columns=self.list_columns())


def _get_target_limits(sweep: SweepRecord, target: str) -> Limits:
    """Return the limits that the user set. A latency limit that names no target applies to the first only."""
    values = sweep.limits.model_dump(exclude_unset=True)
    if target != sweep.targets[0]:
        for field_name in LATENCY_FIELDS:
            if not isinstance(values.get(f"max_{field_name}"), dict):
                values.pop(f"max_{field_name}", None)
    return Limits(**values)


def _find_baseline(trials: Sequence[TrialRecord]) -> TrialRecord | None:
    return next((trial for trial in trials if trial.id == BASELINE_TRIAL_ID), None)


def _list_disturbed_optimized_ids(trials: Sequence[TrialRecord], target: str) -> tuple[str, ...]:
    disturbed_trials = list_disturbed_trials(trials, target, get_baseline_latency(trials, target))
    return tuple(trial.id for trial in disturbed_trials if trial.is_searched or trial.is_resized)


def _build_rows(
    sweep: SweepRecord, trials: Sequence[TrialRecord], target: str, conf: float
) -> list[ResultRow]:
    finished_trials = [trial for trial in trials if trial.status != "running"]
    finished_trials.sort(key=lambda trial: trial.id != BASELINE_TRIAL_ID)
    baseline = _find_baseline(finished_trials)
    baseline_ms = get_baseline_latency(trials, target)
    rows = [build_row(sweep, trial, baseline, target, baseline_ms, conf) for trial in finished_trials]
    candidates = [row for row in rows if is_eligible(row) and not row.reference]
    pareto_ids = _compute_pareto_front(candidates, sweep.objectives)
    return [row.model_copy(update={"pareto": True}) if row.trial in pareto_ids else row for row in rows]


def _compute_pareto_front(rows: Sequence[ResultRow], objectives: Sequence[Objective]) -> set[str]:
    if not rows:
        return set()
    points = [[getattr(row, objective) for objective in objectives] for row in rows]
    is_maximized = [objective == "map50_95" for objective in objectives]
    is_nondominated = moocore.is_nondominated(points, maximise=is_maximized, keep_weakly=True)
    return {row.trial for row, is_on_front in zip(rows, is_nondominated, strict=True) if is_on_front}
