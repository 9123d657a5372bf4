"""Selects the fastest or the most accurate model within the user's limits, and explains the result."""

import shlex
from collections.abc import Sequence

from slimcore.errors import LimitError, SlimError
from tracking.analysis.result_row import ResultRow
from tracking.analysis.results_table import ResultsTable
from tracking.analysis.violation_messages import describe_value, format_violated_flags
from tracking.analysis.violations import (
    Violation,
    ViolationType,
    find_violations,
    iterate_violations,
    satisfies_limits,
)
from tracking.limits import DEFAULT_MAP_DROP, Limits

_GUARD_RULE = "the default guard on classes and object sizes"
_GUARD_REMEDY = " Pass --max-class-drop to accept that drop."


def select_model(table: ResultsTable, limits: Limits) -> ResultRow:
    """Return the preferred eligible model that satisfies the limits. It may be the baseline.

    Args:
        table: The sweep's results on one target.
        limits: Overrides of the sweep's limits.

    Raises:
        SlimError: The baseline is invalid, no model is measured, or a limit has an unknown name.
        LimitError: No model satisfies the limits.
    """
    if table.baseline_error:
        raise SlimError(table.baseline_error)
    rows = table.eligible_rows
    if table.rows_without_latency and not rows:
        raise SlimError(
            f"No complete model has a latency measurement on {table.target} yet. "
            "Measure them with `slimsweep latency`."
        )
    if not rows:
        raise SlimError(
            "This sweep has no complete model with a latency measurement yet. "
            "If it is not running, resume it with `slimsweep run`."
        )
    if rows[0].map_drop is None:
        raise SlimError("The base model has no score, so map_drop is undefined. Run the sweep again.")
    limits = table.resolve_limits(limits)
    table = table.with_conf(limits.conf)
    for row in rank_models(table, limits):
        if satisfies_limits(row, table.base_deployment, limits):
            return row
    unmet_limits = _describe_unmet_limits(table.eligible_rows, table, limits)
    raise LimitError(f"No model meets {unmet_limits} Relax a limit, or add trials.{_describe_caveats(table)}")


def select_optimized_model(table: ResultsTable, limits: Limits) -> tuple[ResultRow, str]:
    """Return the result of `select_model` and its reason, with the baseline excluded.

    If the baseline is the most accurate model within the limits, the next one that is faster is returned.

    Raises:
        LimitError: No optimized model qualifies.
        SlimError: As in `select_model`.
    """
    pick, reason = select_model(table, limits), explain_selection(table, limits)
    if not pick.is_base:
        return pick, reason
    limits = table.resolve_limits(limits)
    table = table.with_conf(limits.conf)
    for row in rank_models(table, limits):
        is_faster = (row.latency_ms or 0) < (pick.latency_ms or 0)
        if is_faster and satisfies_limits(row, table.base_deployment, limits):
            return row, (
                f"{row.trial} is the most accurate optimized model on {row.target} within "
                f"{limits.format_cli_flags()}. The base model is more accurate, and --allow-base selects it."
            )
    raise LimitError(f"{reason} To release the base model, add --allow-base.")


def rank_models(table: ResultsTable, limits: Limits) -> list[ResultRow]:
    """Return the eligible models in order of preference, whether or not they satisfy `limits`."""
    if limits.get_preference() == "speed":
        return table.eligible_rows
    # The sort is stable, so the faster model wins a tie.
    return sorted(table.eligible_rows, key=lambda row: -(row.map50_95 or 0))


def explain_selection(table: ResultsTable, limits: Limits) -> str:
    """Return the reason for the result of `select_model`, and any caveat about latencies or scores."""
    row = select_model(table, limits)
    limits = table.resolve_limits(limits)
    explanation = _describe_selection(row, table.with_conf(limits.conf), limits)
    explanation += _describe_caveats(table)
    if table.precision_notice:
        explanation += f" {table.precision_notice}"
    return explanation


def _describe_caveats(table: ResultsTable) -> str:
    """Describe the excluded models and the disturbed latencies, with a leading space, if there are any."""
    caveats = _describe_profile_exclusions(table)
    if table.rows_without_latency:
        caveats += (
            f" Models excluded until `slimsweep latency` measures them on {table.target}: "
            f"{len(table.rows_without_latency)}."
        )
    if warning := table.describe_disturbed_trials():
        caveats += f" {warning}"
    return caveats


def _describe_profile_exclusions(table: ResultsTable) -> str:
    """Count the models that the target's profile excludes, with a leading space, if there are any."""
    rows = table.rows_violating_profile
    if not rows:
        return ""
    return (
        f" Models excluded by the profile of {table.target}: {len(rows)}, such as {rows[0].trial}. "
        f"{rows[0].profile_violation}"
    )


def _describe_selection(row: ResultRow, table: ResultsTable, limits: Limits) -> str:
    prefers_speed = limits.get_preference() == "speed"
    flags = limits.format_cli_flags()
    if not row.is_base:
        superlative = "fastest" if prefers_speed else "most accurate"
        description = f"{row.trial} is the {superlative} model on {row.target} within {flags}."
        return description + _describe_guarded_models(row, table, limits)
    optimized_rows = [other for other in table.eligible_rows if not other.is_base]
    if not optimized_rows and table.rows_violating_profile:
        reason = "no optimized model with a latency measurement meets the target's profile."
    elif not optimized_rows:
        reason = "no complete optimized model has a latency measurement yet."
    elif not any(satisfies_limits(other, table.base_deployment, limits) for other in optimized_rows):
        reason = f"no optimized model meets {_describe_unmet_limits(optimized_rows, table, limits)}"
    else:
        comparative = f"faster on {row.target}" if prefers_speed else "more accurate"
        reason = f"no optimized model within {flags} is {comparative}."
        reason += _describe_guarded_models(row, table, limits)
    return f"The pick is the unpruned base model: {reason}"


def _describe_guarded_models(pick: ResultRow, table: ResultsTable, limits: Limits) -> str:
    """Name the model that would be the pick without the default guard, with a leading space, if any."""
    for row in rank_models(table, limits):
        if row.trial == pick.trial:
            break
        violations = iterate_violations(row, table.base_deployment, limits)
        if all(violation.type == ViolationType.GUARD for violation in violations):
            worst = max(find_violations(row, table.base_deployment, limits), key=_compute_relative_excess)
            return (
                f" {row.trial} is excluded by {_GUARD_RULE}: it has {describe_value(worst, table.metric)}."
                f"{_GUARD_REMEDY}"
            )
    return ""


def _compute_relative_excess(violation: Violation) -> float:
    """Return the distance from the limit as a fraction of it. A missing measurement is the farthest."""
    if violation.value is None:
        return float("inf")
    return abs(violation.value - violation.limit) / (violation.limit or DEFAULT_MAP_DROP)


def _describe_unmet_limits(rows: Sequence[ResultRow], table: ResultsTable, limits: Limits) -> str:
    """Name the limits that no row satisfies, and the closest row. Each row must violate some limit."""
    baseline = table.base_deployment
    # The worst violation of each limit, which is a type with its target or class.
    violations_by_trial = {}
    for row in rows:
        violations = sorted(find_violations(row, baseline, limits), key=_compute_relative_excess)
        violations_by_trial[row.trial] = {(item.type, item.subject): item for item in violations}
    examples = {key: item for violations in violations_by_trial.values() for key, item in violations.items()}
    all_keys = sorted(examples, key=lambda key: list(ViolationType).index(key[0]))
    unmet_keys = [key for key in all_keys if all(key in item for item in violations_by_trial.values())]
    keys = unmet_keys or all_keys

    def list_relevant_violations(trial: str) -> list[Violation]:
        return [violations_by_trial[trial][key] for key in keys if key in violations_by_trial[trial]]

    closest = min(
        violations_by_trial,
        key=lambda trial: sum(map(_compute_relative_excess, list_relevant_violations(trial))),
    )
    arguments = [argument for key in keys for argument in format_violated_flags(examples[key], limits)]
    rules = [shlex.join(arguments)] if arguments else []
    if (ViolationType.GUARD, None) in keys:
        rules.append(_GUARD_RULE)
    closest_violations = list_relevant_violations(closest)
    values = " and ".join(describe_value(violation, table.metric) for violation in closest_violations)
    description = f"{' and '.join(rules)}{'' if unmet_keys else ' together'}"
    description += f"; the closest is {closest}, with {values}."
    if any(violation.type == ViolationType.GUARD for violation in closest_violations):
        description += _GUARD_REMEDY
    return description
