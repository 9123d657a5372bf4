"""Renders the model card: a release's metrics, pruning summary and reproduction commands."""

import re
import shlex
from importlib.resources import files

import jinja2
import yaml

from slimcore.deployment_counts import OBJECT_SIZES
from slimcore.image_size import count_pixels, get_height_width
from slimcore.latency.target import COMMAND_RUNTIME
from tracking.analysis.artifact_latency import apply_artifact_latency
from tracking.analysis.diagnostics import describe_class_regressions, list_dataset_warnings
from tracking.analysis.gain import GainPart, split_gains
from tracking.analysis.precision import get_target_evaluation, get_target_runtime
from tracking.analysis.result_row import ResultRow
from tracking.analysis.results_table import ResultsTable
from tracking.records import BASELINE_TRIAL_ID, SweepRecord, TrialRecord
from tracking.release_manifest import ReleaseManifest
from tracking.reports.deployment_table import compare_deployment
from tracking.storage.sweep_directory import SweepDirectory


def render_model_card(
    directory: SweepDirectory,
    sweep: SweepRecord,
    table: ResultsTable,
    baseline: TrialRecord,
    trial: TrialRecord,
    manifest: ReleaseManifest,
) -> str:
    """Return the content of `MODEL_CARD.md`.

    Args:
        directory: The sweep directory.
        sweep: The sweep's record.
        table: The sweep's results on the release's target.
        baseline: The baseline's record.
        trial: The record of the released checkpoint.
        manifest: The release's manifest.
    """
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters |= {"text": _escape_markdown, "shell": shlex.quote, "cell": _format_cell}
    template = environment.from_string(
        (files("tracking.reports") / "templates" / "model_card.md.jinja").read_text(encoding="utf-8")
    )
    rows = [row for row in table.rows if row.trial in (BASELINE_TRIAL_ID, manifest.trial)]
    if manifest.finetune_epochs:
        rows.append(manifest.row)
    rows = apply_artifact_latency(rows, manifest.artifacts, trial.timings.get(table.target))
    class_regressions = describe_class_regressions(sweep, baseline, trial, table.target)
    dataset_warnings = list_dataset_warnings(sweep, baseline)
    deployment = None
    evaluation = get_target_evaluation(sweep, trial, table.target)
    if evaluation and table.base_deployment:
        deployment = compare_deployment(evaluation.val, table.base_deployment)
    return template.render(
        sweep=sweep,
        trial=trial,
        input_shape=get_height_width(sweep.get_trial_imgsz(trial)),
        anchor_count=sum(
            count_pixels(sweep.get_trial_imgsz(trial)) // stride**2 for stride in manifest.remaining_strides
        ),
        manifest=manifest,
        columns=[row.trial for row in rows],
        metrics=_format_metrics(table.target, table.metric, rows),
        gain_parts=() if sweep.checkpoint else _split_released_gain(table, rows),
        class_regressions=class_regressions,
        dataset_warnings=dataset_warnings,
        other_warnings=[
            text for text in manifest.warnings if text not in (class_regressions, *dataset_warnings)
        ],
        deployment=deployment,
        object_sizes=OBJECT_SIZES,
        has_test_score=rows[-1].test_map50_95 is not None,
        measurement=trial.timings.get(table.target),
        target=table.target,
        is_command_target=get_target_runtime(sweep, table.target) == COMMAND_RUNTIME,
        trial_count=sum(row.is_pruned for row in table.rows),
        candidate_count=len(table.eligible_rows),
        flags=shlex.join(manifest.arguments),
        settings=yaml.safe_dump(sweep.settings, sort_keys=False, allow_unicode=True).rstrip(),
        directory=directory,
    )


def _split_released_gain(table: ResultsTable, rows: list[ResultRow]) -> tuple[GainPart, ...]:
    """Split the gain of the last of `rows`, with the latencies that the card shows for them."""
    rows_by_trial = {row.trial: row for row in (*table.rows, *rows)}
    return split_gains(table.model_copy(update={"rows": tuple(rows_by_trial.values())})).get(
        rows[-1].trial, ()
    )


def _format_metrics(target: str, metric: str, rows: list[ResultRow]) -> dict[str, list[str]]:
    """Return one cell per row for each metric label, omitting metrics that no row has."""
    formats = {
        "map50_95": (f"{metric}, val", "{:.4f}"),
        "test_map50_95": (f"{metric}, test", "{:.4f}"),
        "map50": (f"{metric.removesuffix('-95')}, val", "{:.4f}"),
        "latency_ms": (f"Median latency on {target}", "{:.2f} ms"),
        "latency_p95_ms": (f"p95 latency on {target}", "{:.2f} ms"),
        "speedup": (f"Speedup on {target}", "{:.2f}×"),
        "gflops": ("GFLOPs", "{:.3f}"),
        "params": ("Parameters", "{:,}"),
    }
    cells_by_label = {"Input, height × width": [f"{row.input_height} × {row.input_width}" for row in rows]}
    if rows[-1].score_precision != "fp32":
        formats = {"float_map50_95": (f"{metric}, val, in float32", "{:.4f}")} | formats
    for field, (label, format_string) in formats.items():
        values = [getattr(row, field) for row in rows]
        if any(value is not None for value in values):
            # For a classifier, `map50` and `map50_95` have the same label and value, so they merge.
            cells_by_label[label] = [_format_cell(value, format_string) for value in values]
    return cells_by_label


def _format_cell(value: float | None, format_string: str) -> str:
    return "–" if value is None else format_string.format(value)


def _escape_markdown(value: object) -> str:
    """Collapse whitespace and escape Markdown syntax in user-provided text."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(str(value).split()))
