"""Resolves the release options to a trial, its limits and the artifacts to export."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from slimcore.errors import LimitError, SlimError
from slimcore.export.formats import ONNX_FORMAT, ExportFormat
from slimcore.latency.target import Target
from sweeps.release.limit_checks import get_export_drop_limit
from sweeps.release.options import ReleaseOptions
from tracking.analysis.result_row import ResultRow
from tracking.analysis.results_table import ResultsTable
from tracking.analysis.selection import explain_selection, select_model, select_optimized_model
from tracking.analysis.violation_messages import describe_violations
from tracking.analysis.violations import ViolationType, find_violations
from tracking.limits import Limits
from tracking.records import (
    BASELINE_TRIAL_ID,
    CHECKPOINT_TRIAL_ID,
    SweepRecord,
    TrialRecord,
    require_single_evaluator,
)

_FLOAT_ONNX_FORMATS = {ONNX_FORMAT, replace(ONNX_FORMAT, precision="")}


@dataclass(frozen=True, kw_only=True)
class TrialSelection:
    """The trial to release, and the table that it was selected from."""

    table: ResultsTable
    trial: TrialRecord
    reason: str
    """How the trial was selected, for the console and the manifest."""
    limits: Limits
    """The limits that every artifact must satisfy, with defaults resolved."""


def select_trial(
    sweep: SweepRecord, trials: Sequence[TrialRecord], options: ReleaseOptions, limits: Limits
) -> TrialSelection:
    """Select `options.trial` if it is set, and otherwise the preferred trial within `limits`.

    Raises:
        LimitError: No trial qualifies, or the selection is the base model without `options.allow_base`.
        SlimError: The scores are not comparable, or the baseline's score is unusable.
    """
    require_single_evaluator(trials)
    table = ResultsTable.from_records(sweep, trials, options.target)
    if table.baseline_error:
        raise SlimError(table.baseline_error)
    table = table.with_conf(table.resolve_limits(limits).conf)
    if sweep.checkpoint:
        row = _get_complete_row(table, CHECKPOINT_TRIAL_ID)
        reason = _check_single_checkpoint(sweep, table, row, table.resolve_limits(limits))
    elif options.trial is not None:
        row = _get_complete_row(table, options.trial)
        if row.is_base and not options.allow_base:
            raise LimitError("--trial base is the unmodified base model. To release it, add --allow-base.")
        reason = f"{'The unpruned base model' if row.is_base else row.trial} was selected with --trial."
        if row.trial in table.disturbed_trials:
            reason += f" {table.describe_disturbed_trials()}"
        if sweep.limits.max_map_drop is None and not table.resolve_limits(limits).has_size_limit:
            limits = limits.merge_defaults(Limits(max_map_drop=get_export_drop_limit(table, row)))
    elif options.allow_base:
        row, reason = select_model(table, limits), explain_selection(table, limits)
    else:
        row, reason = select_optimized_model(table, limits)
    return TrialSelection(
        table=table,
        trial=next(trial for trial in trials if trial.id == row.trial),
        reason=reason,
        limits=table.resolve_limits(limits),
    )


def _check_single_checkpoint(sweep: SweepRecord, table: ResultsTable, row: ResultRow, limits: Limits) -> str:
    """Apply the limits and defaults of `pick` to `row`, and return the reason for its release."""
    if violations := find_violations(row, table.base_deployment, limits):
        remedy = "Relax the limit."
        if any(violation.type == ViolationType.GUARD for violation in violations):
            remedy += " Pass --max-class-drop to accept the drop of a class or object size."
        description = describe_violations(violations, limits, table.metric)
        raise LimitError(f"Nothing was released. {sweep.checkpoint} has {description}. {remedy}")
    return f"{sweep.checkpoint} is within {limits.format_cli_flags()}, compared with {sweep.model}."


def _get_complete_row(table: ResultsTable, trial_id: str) -> ResultRow:
    row = next((row for row in table.rows if row.trial == trial_id), None)
    if row and row.status == "complete":
        if row.profile_violation:
            raise LimitError(
                f"Nothing was released. --trial {trial_id} violates the profile of {table.target}. "
                f"{row.profile_violation} Choose another --trial or --target."
            )
        return row
    problem = f"has status '{row.status}'" if row else "is not a finished trial of this sweep"
    message = f"--trial {trial_id} {problem}. Pass the id of a complete trial."
    if table.front:
        message += f" Pareto front: {', '.join(row.trial for row in table.front)}."
    raise SlimError(message)


def get_baseline(trials: Sequence[TrialRecord]) -> TrialRecord:
    """Return the unpruned model's record.

    Raises:
        SlimError: The baseline has not been evaluated and exported.
    """
    for trial in trials:
        if trial.id == BASELINE_TRIAL_ID and trial.measures and trial.onnx:
            return trial
    raise SlimError("The base model has not been evaluated yet. Resume the sweep with `slimsweep run`.")


def get_target_name(sweep: SweepRecord, trials: Sequence[TrialRecord], target_name: str | None) -> str:
    """Return `target_name`, or the name of the sweep's first target if it is None.

    Raises:
        SlimError: The sweep has no target named `target_name`.
    """
    return _build_unscored_table(sweep, trials, target_name).target


def require_known_limit_names(sweep: SweepRecord, trials: Sequence[TrialRecord], limits: Limits) -> None:
    """Raise a `SlimError` if `limits` names an unknown class or target. The scores may be stale."""
    _build_unscored_table(sweep, trials, None).resolve_limits(limits)


def require_complete_trial(
    sweep: SweepRecord, trials: Sequence[TrialRecord], trial_id: str, target_name: str
) -> None:
    """Raise a `SlimError` unless `trial_id` is complete and meets the profile. The scores may be stale."""
    _get_complete_row(_build_unscored_table(sweep, trials, target_name), trial_id)


def _build_unscored_table(
    sweep: SweepRecord, trials: Sequence[TrialRecord], target_name: str | None
) -> ResultsTable:
    """Build a table without scores, which may come from different evaluators until they are updated."""
    unscored_trials = [trial.model_copy(update={"measures": None}) for trial in trials]
    return ResultsTable.from_records(sweep, unscored_trials, target_name)


@dataclass(frozen=True, kw_only=True)
class ArtifactSpec:
    """An artifact to export, and the target to measure it on."""

    format: ExportFormat
    target_name: str
    target: Target
    is_latency_limited: bool = False
    """Whether `max_latency_ms` applies: the format was requested, and runs on the selected target's host."""


def plan_artifacts(
    formats: Sequence[str], target_name: str, targets: Mapping[str, Target], unmeasured: bool
) -> list[ArtifactSpec]:
    """List the artifacts to export, and assign each to a target.

    An artifact runs on the selected target if that has its runtime. Otherwise it runs on the first target
    that has, or locally if none has. A selected target that compiles ONNX runs the fp32 ONNX artifact.

    Args:
        formats: The values of `--format`. If empty, the selected target's format is exported.
        target_name: The selected target.
        targets: The sweep's targets, by name.
        unmeasured: Whether the release skips all measurements.

    Returns:
        The fp32 ONNX artifact, which every release has, and then each other format once.

    Raises:
        SlimError: A format is invalid, or is not supported with `unmeasured`.
    """
    requested_formats = [ExportFormat.parse(text) for text in formats if text.strip().lower() != "pt"]
    if unmeasured:
        if set(requested_formats) - _FLOAT_ONNX_FORMATS:
            raise SlimError(
                "--unmeasured supports only pt and fp32 onnx. Any other --format must be evaluated."
            )
        return [ArtifactSpec(format=ONNX_FORMAT, target_name="this machine", target=Target())]
    selected_target = targets[target_name]
    selected_runtime = selected_target.runtime_spec
    if not formats:
        requested_formats = [ExportFormat.from_target(selected_target)]

    def create_spec(
        export_format: ExportFormat, candidate_names: Iterable[str], *, is_requested: bool
    ) -> ArtifactSpec:
        if selected_runtime.compiles_onnx and export_format in _FLOAT_ONNX_FORMATS:
            # No other file has a latency on that target.
            return ArtifactSpec(
                format=ONNX_FORMAT, target_name=target_name, target=selected_target, is_latency_limited=True
            )
        runtime = export_format.runtime
        name = next((name for name in candidate_names if targets[name].runtime == runtime), None)
        target = targets[name] if name else Target.parse({"runtime": runtime})
        is_same_host = (target.ssh, target.resource) == (selected_target.ssh, selected_target.resource)
        return ArtifactSpec(
            format=replace(export_format, precision=export_format.precision or target.precision),
            target_name=name or f"local {runtime}",
            target=target,
            is_latency_limited=is_requested and is_same_host and selected_runtime.runs_on_host,
        )

    # The implicit ONNX artifact must not require a remote target other than the selected one.
    local_names = [name for name, target in targets.items() if target.is_local]
    specs = {ONNX_FORMAT: create_spec(ONNX_FORMAT, [target_name, *local_names], is_requested=False)}
    for export_format in requested_formats:
        spec = create_spec(export_format, [target_name, *targets], is_requested=True)
        specs[spec.format] = spec
    return list(specs.values())


def format_release_arguments(
    options: ReleaseOptions, trial_id: str, formats: Sequence[str], limits: Limits
) -> tuple[str, ...]:
    """Return the command-line arguments that reproduce the artifacts.

    `--out` and the registry options are omitted, because they do not affect the artifacts.
    """
    values = options.model_dump(exclude={"trial", "name", "alias", "tracking_uri"})
    arguments = [] if trial_id == CHECKPOINT_TRIAL_ID else [f"--trial={trial_id}"]
    for name, value in values.items():
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            arguments.append(flag)
        elif value:
            arguments.append(f"{flag}={value}")
    arguments += [f"--format={text}" for text in formats]
    return (*arguments, *limits.to_cli_arguments())
