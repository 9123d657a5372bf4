import math
import subprocess
import sys

import pytest

from slimcore.errors import SlimError
from tracking.analysis.results_table import ResultsTable
from tracking.analysis.selection import explain_selection, select_model
from tracking.limits import Limits


@pytest.fixture
def table(record_factory):
    return ResultsTable.from_records(record_factory.create_sweep(), record_factory.create_trials())


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({}, "t001"),  # In floating point, 0.80 - 0.79 slightly exceeds the default of 0.01.
        ({"max_map_drop": 0}, "base"),
        ({"max_map_drop": 0.05}, "t002"),
        ({"max_latency_ms": 6}, "t001"),
        ({"max_latency_ms": 6, "max_map_drop": 1}, "t002"),
        ({"max_map_drop": 0.03, "max_params": 5e5, "max_gflops": 2.5}, "t001"),
    ],
)
def test_select_model_returns_fastest_within_limits(table, limits, expected):
    assert select_model(table, Limits(**limits)).trial == expected


def test_select_model_breaks_latency_tie_by_accuracy(record_factory):
    table = ResultsTable.from_records(
        record_factory.create_sweep(),
        [*record_factory.create_trials(), record_factory.create_trial("t005", 0.795, 5)],
    )
    assert select_model(table, Limits()).trial == "t005"


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        (
            {"max_latency_ms": 1, "max_map_drop": 0.01},
            "-ms 1; the closest is t002, with 2.000 ms on host CPU",
        ),
        ({"max_params": 1000}, "--max-params 1000; the closest is t002, with 200,000 parameters"),
        ({"max_map_drop": 0.01, "max_gflops": 2}, "--max-gflops 2 together; the closest is t001"),
    ],
)
def test_select_model_error_names_unmet_limit_and_closest_trial(table, limits, message):
    with pytest.raises(SlimError, match=message):
        select_model(table, Limits(**limits))


def test_explain_selection_reports_baseline_selection(table):
    assert explain_selection(table, Limits(max_map_drop=0.005)) == (
        "The pick is the unpruned base model: no optimized model meets --max-map-drop 0.005; "
        "the closest is t001, with a drop of 0.0100 in mAP50-95."
    )


def test_explain_selection_counts_models_without_latency(record_factory):
    table = ResultsTable.from_records(
        record_factory.create_sweep(),
        [*record_factory.create_trials(), record_factory.create_trial("t005", timings={})],
    )
    assert explain_selection(table, Limits()).endswith("measures them on host CPU: 1.")
    with pytest.raises(SlimError, match=r"^No model meets .* measures them on host CPU: 1\.$"):
        select_model(table, Limits(max_latency_ms=0.001))


def test_unmet_limit_names_the_latencies_that_are_upper_bounds(record_factory):
    table = ResultsTable.from_records(record_factory.create_sweep(), record_factory.create_trials())
    table = table.model_copy(update={"disturbed_trials": ("t002",)})
    with pytest.raises(SlimError, match=r"^No model meets .* latency of t002 is an upper bound"):
        select_model(table, Limits(max_latency_ms=0.001))


def test_select_model_rejects_sweep_without_results(record_factory):
    with pytest.raises(SlimError, match="no complete model with a latency measurement"):
        select_model(
            ResultsTable.from_records(record_factory.create_sweep(), record_factory.create_trials()[-1:]),
            Limits(),
        )
    with pytest.raises(SlimError, match="slimsweep latency"):
        select_model(
            ResultsTable.from_records(
                record_factory.create_sweep(), [record_factory.create_trial("base", timings={})]
            ),
            Limits(),
        )
    with pytest.raises(SlimError, match="base model has no score"):
        select_model(
            ResultsTable.from_records(record_factory.create_sweep(), record_factory.create_trials()[1:]),
            Limits(),
        )


@pytest.mark.parametrize(
    "limits", [{"max_map_drop": 2}, {"max_map_drop": -0.1}, {"max_gflops": 0}, {"max_params": math.nan}]
)
def test_limits_reject_out_of_range_values(limits):
    with pytest.raises(SlimError, match=next(iter(limits))):
        Limits.parse(limits)


def test_selection_imports_no_heavy_dependencies():
    script = (
        "import sys, tracking.analysis.selection, tracking.release_manifest, tracking.mlflow_backend.uri; "
        "print(*sys.modules)"
    )
    imported_modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"mlflow", "pandas", "plotly", "ray", "sweeps", "torch"} & set(imported_modules)
