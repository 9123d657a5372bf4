"""Formats results for the terminal. The console must disable markup, because cells contain user input."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.filesize import decimal
from rich.table import Table

from slimcore.config.duration import format_duration
from slimcore.image_size import format_height_width
from slimcore.latency.disturbance import is_disturbed
from slimcore.results import EvaluationResult, LatencyMeasurement, PruneReport
from tracking.analysis.rounding import round_up_significant
from tracking.limits import Limits
from tracking.records import CLASSIC_SETTINGS

if TYPE_CHECKING:
    from sweeps.planning.preflight import PreflightReport
    from tracking.analysis.result_row import ResultRow
    from tracking.release_manifest import ReleaseManifest
    from tracking.status import SweepStatus


def build_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], *, left_aligned_count: int = 1
) -> Table:
    """Build a table whose first `left_aligned_count` columns are left-aligned, and the rest right-aligned."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for index, heading in enumerate(headings):
        table.add_column(
            heading,
            justify="left" if index < left_aligned_count else "right",
            overflow="fold",
            no_wrap=not index,
        )
    for row in rows:
        table.add_row(*map(str, row))
    return table


def build_models_table(rows: Sequence["ResultRow"], metric: str) -> Table:
    """Build a table of measured models. `metric` is the heading of the score column."""

    names: Sequence[str] = CLASSIC_SETTINGS
    if any("imgsz" in row.settings for row in rows):
        # With all five settings and a resized model's id, the table would not fit in 80 columns.
        names = ("imgsz", "ratio", "sparsity")

    def format_cells(row: "ResultRow") -> list[object]:
        settings = [row.settings.get(name, "") for name in names]
        latency_cells = [_format_cost(row.latency_ms), f"{row.speedup:.2f}×"]
        return [row.label, f"{row.map50_95:.3f}", *latency_cells, _format_cost(row.gflops), *settings]

    latency_heading = f"ms, {rows[0].target}" if rows else "ms"
    headings = ("trial", metric, latency_heading, "speedup", "GFLOPs", *names)
    return build_table(headings, map(format_cells, rows))


def _format_cost(value: float | None) -> str:
    return "" if value is None else f"{round_up_significant(value, 3):g}"


def build_artifacts_table(manifest: "ReleaseManifest") -> Table:
    """Build a table of a release's artifacts. A metric that was not measured is an empty cell."""

    def format_value(value: float | None, template: str) -> str:
        return "" if value is None else template.format(value)

    rows = (
        [
            artifact.name,
            artifact.target or "",
            decimal(artifact.bytes),
            format_value(artifact.map50_95, "{:.4f}"),
            format_value(artifact.map_drop, "{:.4f}"),
            format_value(artifact.deployment.recall if artifact.deployment else None, "{:.3f}"),
            _format_cost(artifact.latency_ms),
            format_value(artifact.speedup, "{:.2f}×"),
        ]
        for artifact in manifest.artifacts
    )
    return build_table(
        ("file", "target", "size", manifest.metric, "drop", "recall", "ms", "speedup"),
        rows,
        left_aligned_count=2,
    )


def format_preflight_report(report: "PreflightReport") -> list[str]:
    """Return the lines that summarize the model, the dataset, the targets and the plan."""
    splits = ", ".join(
        f"{name} {split.images:,} ({split.objects:,})" for name, split in report.splits.items()
    )
    epochs = ", ".join(f"{stage} {count}" for stage, count in report.epochs.items())
    trials = f"{report.trials} trials" if report.trials else "unlimited trials"
    if report.drafts:
        trials += f" ({report.drafts} as drafts)"
    if report.warm_start:
        trials += f" from {report.prior_trials} earlier ones in {report.warm_start}"
    if report.time:
        trials += f" within {report.time}"
    allocation, estimate = report.allocation, report.estimate
    lines = [
        f"Model   {report.model}",
        f"        {report.task} at {format_height_width(report.imgsz)} px, {report.params:,} parameters, "
        f"{report.gflops:.3g} GFLOPs, {report.prunable_share:.0%} of channels prunable",
    ]
    if report.searched_shapes:
        lines.append(f"        searched input shapes: {', '.join(report.searched_shapes)}")
    if report.searched_activations:
        lines.append(f"        searched activations: {', '.join(report.searched_activations)}")
    if report.whole_blocks:
        lines.append(f"        not prunable: {', '.join(report.whole_blocks)}")
    return [
        *lines,
        *(f"        reference: {reference}" for reference in report.references),
        f"Data    {report.data_root}",
        f"        images (objects): {splits}; {decimal(report.decoded_bytes, precision=0)} decoded",
        *(f"        {warning}" for warning in report.notes),
        *(f"Target  {name}: {conditions}" for name, conditions in report.targets.items()),
        *_format_limits(report.limits),
        f"MLflow  {report.tracking}",
        f"Plan    {trials}; epochs: {epochs}; batch {report.batch}",
        f"        {allocation.slots} at a time, each with {allocation.cpus} CPU and {allocation.gpus:g} GPU",
        f"        estimated {format_duration(estimate.seconds)} "
        f"({format_duration(estimate.trial_seconds)} per trial) "
        f"and {decimal(estimate.disk_bytes, precision=0)} of disk",
    ]


def _format_limits(limits: Limits) -> list[str]:
    """Return the lines with the limits that the user set, and the goal that follows from them."""
    flags = limits.format_cli_flags()
    if not flags:
        return []
    goal = "fastest" if limits.get_preference() == "speed" else "most accurate"
    lines = [f"Limits  {flags}; the pick is the {goal} model within them"]
    if limits.max_latency_ms or limits.max_latency_p95_ms:
        lines.append(
            "        latency excludes preprocessing and NMS: see `slimsweep latency MODEL --data DATA`"
        )
    return lines


def format_status(status: "SweepStatus") -> list[str]:
    """Return the lines that summarize a sweep's state, its trial counts and its pick."""
    counts = ", ".join(f"{count} {name}" for name, count in status.trials.items() if count) or "none"
    if status.requested_trials:
        counts += f"; {status.requested_trials} requested"
    return [
        f"Sweep   {status.directory}",
        f"State   {status.state}. {status.error}" if status.error else f"State   {status.state}",
        f"Trials  {counts}",
        f"Pick    {status.reason}",
        f"MLflow  {status.tracking}",
        f"Report  {status.report}",
    ]


def build_classes_table(report: "PreflightReport") -> Table:
    """Build a table of the object count of each class in each split."""
    splits = report.splits.values()
    counts = {name: [split.classes[name] for split in splits] for name in report.splits["train"].classes}
    table = build_table(
        ["class", *report.splits], ([name, *split_counts] for name, split_counts in counts.items())
    )
    if report.task != "classify":
        table.add_section()
        table.add_row("images without objects", *(str(split.backgrounds) for split in splits))
    return table


def build_layers_table(report: PruneReport) -> Table:
    """Build a table of each layer's channel count before and after pruning."""
    rows = ((layer.name, layer.before, layer.after or "removed") for layer in report.layers)
    return build_table(("layer", "before", "after"), rows)


def format_prune_report(report: PruneReport) -> list[str]:
    """Return the lines that summarize the pruning ratio, the safe limit and the removed modules."""
    lines = [
        f"Removed {report.ratio_reached:.1%} of the {report.measure}; {report.ratio:.1%} was requested.",
        f"Safe limit: |γ| {report.safe_gamma:.3g}, at ratio {report.safe_ratio:.3f}. "
        "Above it, a layer keeps only its highest-scoring block of channels.",
    ]
    if levels := report.levels:
        stage = f", and the {levels.stage} stage" if levels.stage else ""
        lines.append(f"Removed the heads of {', '.join(levels.removed)}{stage}.")
    if report.removed_blocks:
        lines.append(f"Removed blocks: {', '.join(report.removed_blocks)}")
    if report.whole_blocks:
        lines.append(
            f"Not pruned, because they use an unsupported operation: {', '.join(report.whole_blocks)}"
        )
    return lines


def format_evaluation(evaluation: EvaluationResult) -> str:
    """Format the val score, the test score if there is one, and the model size as one line."""
    test = f", test {evaluation.test.map50_95:.3f}" if evaluation.test else ""
    size = f"{evaluation.params:,} parameters, {evaluation.gflops:.3g} GFLOPs"
    return f"val {evaluation.val.map50_95:.3f}{test}; {size}"


def format_latency(measurement: LatencyMeasurement, target_name: str) -> str:
    """Format a measurement and its environment as one line, marking a disturbed one as an upper bound."""
    latencies = f"{measurement.median_ms:.3g} ms median, {measurement.p95_ms:.3g} ms p95"
    line = f"{latencies} on {target_name} ({measurement})"
    if is_disturbed(measurement):
        line += ". Background load disturbed every attempt, so these are upper bounds."
    return line
