import pytest

from sweeps.release.options import ReleaseOptions
from sweeps.release.plan import select_trial
from tracking.analysis.diagnostics import list_sweep_diagnostics
from tracking.analysis.results_table import ResultsTable
from tracking.analysis.selection import explain_selection
from tracking.limits import Limits


@pytest.mark.parametrize(("baseline_ms", "is_disturbed"), [(10, False), (20, True)])
def test_pick_release_and_report_mark_a_disturbed_latency(record_factory, baseline_ms, is_disturbed):
    sweep = record_factory.create_sweep()
    trials = [
        record_factory.create_trial("base"),
        record_factory.create_trial("t001", timings=record_factory.create_timings(5, baseline_ms)),
        record_factory.create_trial("t002", ms=6),
    ]
    table = ResultsTable.from_records(sweep, trials)
    assert table.rows[1].latency_ms == 5
    for message in (
        explain_selection(table, Limits()),
        select_trial(sweep, trials, ReleaseOptions(trial="t001"), Limits()).reason,
        " ".join(list_sweep_diagnostics(sweep, trials, table)),
    ):
        assert ("latency of t001 is an upper bound" in message) == is_disturbed
