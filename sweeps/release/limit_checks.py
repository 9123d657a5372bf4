"""Checks a release's checkpoint and each exported file against the limits."""

import shlex
from collections.abc import Sequence

from slimcore.errors import LimitError, SlimError
from tracking.analysis.result_row import ResultRow
from tracking.analysis.results_table import ResultsTable
from tracking.analysis.selection import rank_models
from tracking.analysis.violation_messages import describe_test_drop, describe_violations
from tracking.analysis.violations import Violation, ViolationType, exceeds_test_drop, find_violations
from tracking.limits import LATENCY_FIELDS, Limits, format_flag, get_default_map_drop
from tracking.release_manifest import CHECKPOINT_FILE_NAME, Artifact

_LATENCY_TYPES = {ViolationType.LATENCY, ViolationType.LATENCY_P95}
_SIZE_TYPES = {*_LATENCY_TYPES, ViolationType.PARAMS, ViolationType.GFLOPS}


def get_export_drop_limit(table: ResultsTable, row: ResultRow) -> float:
    """Return a `max_map_drop` of the drop of `row` plus the default limit, which an export may add."""
    margin = get_default_map_drop(table.base.map50_95 if table.base else None)
    return min(1, round(max(0, row.map_drop or 0, row.float_map_drop or 0) + margin, 4))


class LimitChecker:
    """Raises `LimitError` for a file of one trial that violates a limit.

    The default guard constrains the selection, and what an export loses. If the checkpoint itself violates
    it, as one that `--trial` names may, that is a warning. Without `max_map_drop`, an export is held to
    `get_export_drop_limit`.

    Args:
        table: The sweep's results on the selected target, at the threshold `limits.conf`.
        row: The released trial's row in `table`.
        limits: The resolved limits.
        sweep_path: The sweep's directory, for messages.
    """

    def __init__(self, table: ResultsTable, row: ResultRow, limits: Limits, sweep_path: str) -> None:
        self._table = table
        self._row = row
        self._limits = limits
        self._sweep_path = sweep_path

    def check_stored_metrics(self, *, include_latency: bool, include_accuracy: bool) -> None:
        """Check the results that the sweep stored.

        Args:
            include_latency: False if an exported file's latency on the selected target is checked instead.
            include_accuracy: False before extra fine-tuning, which changes only the accuracy.

        Raises:
            LimitError: A limit is violated, or the test drop exceeds `max_map_drop` by more than noise.
            SlimError: A latency limit names a target on which the trial has no measurement.
        """
        violations = []
        for violation in self._find_violations(self._row, self._limits):
            is_own_latency = violation.type in _LATENCY_TYPES and violation.subject == self._row.target
            if violation.type == ViolationType.GUARD or (is_own_latency and not include_latency):
                continue
            if include_accuracy or violation.type in _SIZE_TYPES:
                violations.append(violation)
        for violation in violations:
            if violation.type == ViolationType.LATENCY and violation.value is None:
                command = shlex.join(
                    ["slimsweep", "latency", self._sweep_path, f"--target={violation.subject}"]
                )
                raise SlimError(
                    f"{self._row.trial} has no latency measurement on {violation.subject}, which "
                    f"{format_flag(violation.type)} requires. Run `{command}` first."
                )
        remedy = "Relax the limit, or choose another --trial."
        if violations:
            precision = self._row.score_precision
            subject = CHECKPOINT_FILE_NAME if precision == "fp32" else f"The {precision} file"
            raise self._create_error(subject, violations, self._limits, remedy)
        if include_accuracy and exceeds_test_drop(self._row, self._limits):
            raise LimitError(f"Nothing was released. {describe_test_drop(self._row, self._limits)} {remedy}")

    def check_artifact(self, artifact: Artifact, *, is_latency_limited: bool) -> None:
        """Check the measurements of an exported file.

        Args:
            artifact: The file, with its metrics.
            is_latency_limited: Whether the selected target's latency limits apply to it.

        Raises:
            LimitError: A limit is violated.
        """
        latency_limits = {}
        for field in LATENCY_FIELDS:
            limit = self._limits.get_latency_limits(self._row.target, field).get(self._row.target)
            latency_limits[f"max_{field}"] = limit if is_latency_limited else None
        limits = self._limits.model_copy(update=latency_limits)
        metrics = {field: getattr(artifact, field) for field in ("map_drop", "deployment", *LATENCY_FIELDS)}
        row = self._row.model_copy(update=metrics | {"target": artifact.target or self._row.target})

        stored_groups = {_get_group(item) for item in self._find_violations(self._row, self._limits)}
        violations = [
            violation
            for violation in self._find_violations(row, limits)
            if violation.type != ViolationType.GUARD or _get_group(violation) not in stored_groups
        ]
        if not violations:
            self._check_export_loss(artifact)
            return
        remedy = "Relax the limit, or choose another --format or --trial."
        # A measured artifact has no speedup only if every attempt was disturbed.
        if artifact.speedup is None and any(violation.type in _LATENCY_TYPES for violation in violations):
            remedy = (
                "That latency is only an upper bound, because background load disturbed every attempt. "
                f"Rerun the command when {artifact.target} is idle, relax the limit, "
                "or choose another --format or --trial."
            )
        if any(violation.type == ViolationType.GUARD for violation in violations):
            remedy += " Pass --max-class-drop to accept the drop of a class or object size."
        raise self._create_error(
            artifact.name, violations, limits, remedy + self._suggest_alternative_trial(artifact)
        )

    def _check_export_loss(self, artifact: Artifact) -> None:
        """Without `max_map_drop`, the accuracy for which the model was selected must survive its export."""
        limit = get_export_drop_limit(self._table, self._row)
        if self._limits.max_map_drop is None and artifact.map_drop is not None and artifact.map_drop > limit:
            raise LimitError(
                f"Nothing was released. {artifact.name} of {self._row.trial} has a drop of "
                f"{artifact.map_drop:.4f} in {self._table.metric}, but had {self._row.map_drop:.4f} before "
                f"export, which allows {limit:.4f}. Choose another --format, or accept that drop with "
                f"--trial {self._row.trial} --max-map-drop {artifact.map_drop:.4f}."
            )

    def _find_violations(self, row: ResultRow, limits: Limits) -> list[Violation]:
        return find_violations(row, self._table.base_deployment, limits)

    def _create_error(
        self, file_name: str, violations: Sequence[Violation], limits: Limits, remedy: str
    ) -> LimitError:
        description = describe_violations(violations, limits, self._table.metric)
        return LimitError(
            f"Nothing was released. {file_name} of {self._row.trial} has {description}. {remedy}"
        )

    def _suggest_alternative_trial(self, artifact: Artifact) -> str:
        """Name the preferred trial that would satisfy `max_map_drop` after the same loss from export.

        Returns:
            A sentence with a leading space. It is empty if `artifact` satisfies `max_map_drop`, or if no
            other trial would.
        """
        if self._limits.max_map_drop is None:
            return ""
        stored_drop = self._row.map_drop or 0
        allowed_drop = self._limits.max_map_drop - (artifact.map_drop or 0) + stored_drop
        if allowed_drop >= stored_drop:
            return ""
        limits = self._limits.model_copy(update={"max_map_drop": allowed_drop})
        for row in rank_models(self._table, limits):
            if not self._find_violations(row, limits):
                return f" {row.trial} scores {stored_drop - (row.map_drop or 0):.4f} higher before export."
        return ""


def _get_group(violation: Violation) -> tuple[str, bool] | None:
    """Identify the class or object size of a violation, if it has one."""
    comparison = violation.comparison
    return (comparison.name, comparison.is_size) if comparison else None
