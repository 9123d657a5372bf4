import pytest

from slimcore.errors import LimitError
from sweeps.release.limit_checks import LimitChecker
from tracking.analysis.results_table import ResultsTable
from tracking.limits import Limits
from tracking.release_manifest import Artifact


@pytest.fixture
def check_export(record_factory):
    """A function that checks a file with the recall of trial `exported_id` as an export of `trial_id`."""
    trials = [
        record_factory.create_detector_trial(name, 0.8, ms, {"buoy": (100, 0.8, {0.905: found_count})})
        for name, ms, found_count in (("base", 10, 90), ("t001", 5, 88), ("t002", 2, 10))
    ]
    table = ResultsTable.from_records(record_factory.create_sweep(), trials)
    rows = {row.trial: row for row in table.rows}

    def check_export(trial_id, exported_id, map_drop=0, **limits):
        checker = LimitChecker(table, rows[trial_id], table.resolve_limits(Limits(**limits)), "sweep")
        checker.check_stored_metrics(include_latency=False, include_accuracy=True)
        metrics = {
            "map_drop": map_drop,
            "latency_ms": 3,
            "latency_p95_ms": 4,
            "speedup": 2,
            "target": table.target,
        }
        artifact = Artifact(
            name="model.onnx",
            format="onnx",
            bytes=1,
            sha256={},
            deployment=rows[exported_id].deployment,
            **metrics,
        )
        checker.check_artifact(artifact, is_latency_limited=True)

    return check_export


def test_guard_limits_what_an_export_loses_but_not_an_explicit_checkpoint(check_export):
    check_export("t002", "t002")
    with pytest.raises(LimitError, match=r"model\.onnx of t001 .* recall of buoy .* --max-class-drop"):
        check_export("t001", "t002")


def test_min_recall_applies_to_the_checkpoint_and_to_the_export(check_export):
    check_export("t001", "t001", min_recall={"buoy": 0.88})
    with pytest.raises(LimitError, match=r"model\.pt of t001 has a recall of 0\.880 .* 0\.010 under"):
        check_export("t001", "base", min_recall={"buoy": 0.89})
    with pytest.raises(LimitError, match=r"model\.onnx of base has a recall of 0\.880"):
        check_export("base", "t001", min_recall={"buoy": 0.89})


def test_p95_limit_applies_to_the_measurement_of_the_export(check_export):
    check_export("t001", "t001", max_latency_p95_ms={"host CPU": 4})
    with pytest.raises(LimitError, match=r"model\.onnx of t002 has a p95 of 4\.000 ms on host CPU"):
        check_export("t002", "t002", max_latency_p95_ms=3.5)


def test_export_must_keep_the_accuracy_of_a_model_selected_by_size(check_export):
    check_export("t001", "t001", map_drop=0.01, max_latency_ms=8)
    with pytest.raises(LimitError, match=r"drop of 0\.1500 .* --trial t001 --max-map-drop 0\.1500"):
        check_export("t001", "t001", map_drop=0.15, max_latency_ms=8)
    check_export("t001", "t001", map_drop=0.15, max_latency_ms=8, max_map_drop=0.15)
