"""`pick`: selects one model of a stored sweep, with the reason, its figures and any warnings."""

from collections.abc import Callable
from dataclasses import dataclass

from slimcore.errors import SlimError
from tracking.analysis.result_row import ResultRow
from tracking.analysis.results_table import ResultsTable
from tracking.analysis.selection import explain_selection, select_model
from tracking.analysis.summary import list_model_warnings, summarize_model
from tracking.limits import Limits
from tracking.storage.integrity import verify_stored_file
from tracking.storage.sweep_directory import SweepDirectory


@dataclass(frozen=True, kw_only=True)
class Pick:
    """The selected model, and the table that it was selected from."""

    table: ResultsTable
    row: ResultRow
    reason: str
    summary: list[str]
    warnings: list[str]


def pick_model(
    directory: SweepDirectory, target: str | None, overrides: Limits, announce: Callable[[str], None]
) -> Pick:
    """Select the preferred model within the limits.

    No model is evaluated, unless `min_recall` is set and the stored scores have no recall.

    Args:
        directory: The sweep's directory.
        target: The target to select on, by default the sweep's first.
        overrides: Overrides of the sweep's limits.
        announce: Receives the progress messages of such an evaluation.

    Raises:
        SlimError: No model satisfies the limits, or the selected model's weights are damaged.
    """
    sweep, trials = directory.read_sweep(), directory.read_trials()
    table = ResultsTable.from_records(sweep, trials, target)
    lacks_recall = table.base_deployment is not None and table.base_deployment.recall is None
    if lacks_recall and not table.baseline_error and any(table.resolve_limits(overrides).min_recall.values()):
        _evaluate_stored_models(directory, announce)
        sweep, trials = directory.read_sweep(), directory.read_trials()
        table = ResultsTable.from_records(sweep, trials, target)

    limits = table.resolve_limits(overrides)
    table = table.with_conf(limits.conf)
    row = select_model(table, overrides)
    if row.weights:
        verify_stored_file(directory.root, row.weights)
    warnings = list_model_warnings(sweep, trials, table, row, limits)
    return Pick(
        table=table,
        row=row,
        reason=explain_selection(table, overrides),
        summary=summarize_model(table, row, limits),
        warnings=warnings,
    )


def _evaluate_stored_models(directory: SweepDirectory, announce: Callable[[str], None]) -> None:
    # These import torch, which `pick` does not otherwise need.
    from sweeps.planning.rescoring import update_stored_scores
    from sweeps.planning.stored_dataset import read_sweep_dataset
    from tracking.mlflow_backend.uri import get_stored_uri

    sweep, baseline = directory.read_sweep(), directory.read_trials()[0]
    tracking_uri = get_stored_uri(sweep)
    try:
        dataset = read_sweep_dataset(directory.root, sweep, baseline)
        update_stored_scores(directory, dataset, trust=False, tracking_uri=tracking_uri, announce=announce)
    except SlimError as error:
        raise SlimError(
            "min_recall cannot be checked: this sweep's stored scores have no recall, and evaluating its "
            f"weights again failed. {error} Pass --min-recall to `slimsweep release`, which also takes "
            "--data and --trust-model, or omit it."
        ) from error
