"""Renders `report.html`, a self-contained page for comparing and selecting models."""

from collections.abc import Sequence
from datetime import datetime
from importlib.resources import files
from pathlib import Path

import jinja2
from plotly.offline import get_plotlyjs

from slimcore.image_size import format_height_width
from tracking.analysis.diagnostics import list_dataset_warnings, list_sweep_diagnostics
from tracking.analysis.importance import compute_importances
from tracking.analysis.results_table import ResultsTable
from tracking.records import BASELINE_TRIAL_ID, SweepRecord, TrialRecord
from tracking.reports.report_data import Layout, serialize_sweep, serialize_trial
from tracking.storage.path import StoragePath
from tracking.storage.sweep_directory import SweepDirectory

_TEMPLATE_DIRECTORY = files("tracking.reports") / "templates"
_SCRIPTS = (
    "dom.js",
    "format.js",
    "charts.js",
    "state.js",
    "deployment.js",
    "limits.js",
    "limit_controls.js",
    "release_command.js",
    "pick.js",
    "gain.js",
    "pareto_chart.js",
    "trials_table.js",
    "class_tables.js",
    "curves.js",
    "examples.js",
    "detail.js",
    "report.js",
)


def write_report(
    directory: SweepDirectory, sweep: SweepRecord, trials: Sequence[TrialRecord], *, live: bool = False
) -> Path:
    """Write `report.html` to the sweep directory.

    Args:
        directory: The sweep directory.
        sweep: The sweep's record.
        trials: All trial records of the sweep.
        live: Whether the page reloads periodically, because the sweep is still running.

    Returns:
        The report's local path. For a sweep on S3, this is a local copy.
    """
    tables = ResultsTable.build_per_target(sweep, trials)
    table = tables[sweep.targets[0]]
    baseline = next((trial for trial in trials if trial.id == BASELINE_TRIAL_ID), None)
    layouts: dict[Layout, int] = {}
    # A generator, because all details together would dominate a large sweep's memory use.
    details = (
        (trial.id, serialize_trial(baseline, trial, layouts)) for trial in trials if trial.status != "running"
    )
    draft_ids = {trial.id for trial in trials if trial.draft}
    fully_trained_rows = [row for row in table.eligible_rows if row.is_pruned and row.trial not in draft_ids]
    data = serialize_sweep(sweep, trials, baseline, tables) | {
        "directory": directory.root.path,
        "localDirectory": str(directory.local_directory),
        "live": live,
        "details": {},
    }
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    chunks = environment.from_string(_read_template("report.html")).generate(
        sweep=sweep,
        table=table,
        model_name=Path(sweep.model).name,
        input_shape=format_height_width(sweep.imgsz),
        has_eligible_model=any(target_table.eligible_rows for target_table in tables.values()),
        statuses=[trial.status for trial in trials if trial.is_searched],
        baseline_measurements=baseline.timings if baseline else {},
        diagnostics=list_sweep_diagnostics(sweep, trials, table),
        dataset_warnings=list_dataset_warnings(sweep, baseline),
        importances=compute_importances(fully_trained_rows),
        fully_trained_count=len(fully_trained_rows),
        generated_at=datetime.now().astimezone(),
        data=data,
        details=details,
        layouts=layouts,
        style=_read_template("report.css"),
        scripts=[get_plotlyjs(), *map(_read_template, _SCRIPTS)],
    )
    page = b"".join(chunk.encode() for chunk in chunks)
    directory.report.write(page)
    if directory.root.is_remote:
        (StoragePath.from_uri(directory.local_directory) / directory.report.name).write(page)
    return directory.local_directory / directory.report.name


def _read_template(name: str) -> str:
    return (_TEMPLATE_DIRECTORY / name).read_text(encoding="utf-8")
