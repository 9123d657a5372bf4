import pytest

from slimcore.results import AccuracyMetrics, ConvertedEvaluation
from slimsweep import split_gains
from tracking.analysis.gain import Optimization
from tracking.analysis.results_table import ResultsTable


@pytest.fixture
def trials(record_factory):
    return [
        record_factory.create_trial("base", 0.80, 10),
        record_factory.create_trial("base-32x64", 0.79, 4, imgsz=(32, 64), prune=None),
        record_factory.create_trial("t001", 0.76, 2, imgsz=(32, 64)),
        record_factory.create_trial("t002", 0.81, 5),
        record_factory.create_trial("t003", 0.70, 1, imgsz=32),
        record_factory.create_unfinished_trial("base-32x32", "failed", imgsz=32, prune=None),
        record_factory.create_trial("ref-1", reference="small.pt"),
    ]


def test_split_gains_compares_each_model_with_the_unpruned_model_at_its_shape(record_factory, trials):
    assert split_gains(ResultsTable.from_records(record_factory.create_sweep(), trials)) == {
        "base": (),
        "base-32x64": ((Optimization.SHAPE, 2.5, 0.01),),
        "t001": ((Optimization.SHAPE, 2.5, 0.01), (Optimization.PRUNING, 2, 0.03)),
        "t002": ((Optimization.PRUNING, 2, -0.01),),
        "t003": ((Optimization.SHAPE_AND_PRUNING, 10, 0.1),),
    }


@pytest.mark.parametrize(("float32_ms", "expected_speedup"), [(15, 1.5), (None, None)])
def test_split_gains_starts_from_the_float32_baseline(record_factory, trials, float32_ms, expected_speedup):
    def convert_trial(trial, score):
        converted = ConvertedEvaluation(val=AccuracyMetrics(map50=1, map50_95=score), runtime="onnxruntime")
        measures = trial.measures.model_copy(update={"converted": {"onnxruntime:int8": converted}})
        timing = trial.timings["host CPU"].model_copy(update={"float32_median_ms": float32_ms})
        return trial.model_copy(update={"measures": measures, "timings": {"host CPU": timing}})

    sweep = record_factory.create_sweep(settings={"targets": {"host CPU": {"precision": "int8"}}})
    table = ResultsTable.from_records(sweep, list(map(convert_trial, trials, (0.795, 0.78, 0.74))))
    assert split_gains(table)["t001"] == (
        (Optimization.PRECISION, expected_speedup, 0.005),
        (Optimization.SHAPE, 2.5, 0.015),
        (Optimization.PRUNING, 2, 0.04),
    )
    assert table.rows[2].map_drop == 0.06


def test_precision_speedup_excludes_a_slowdown_during_the_baseline_measurement(record_factory, trials):
    slow_fields = {"median_ms": 20, "base_median_ms": 20, "float32_median_ms": 30}
    timing = trials[0].timings["host CPU"].model_copy(update=slow_fields)
    trials[0] = trials[0].model_copy(update={"timings": {"host CPU": timing}})
    sweep = record_factory.create_sweep(settings={"targets": {"host CPU": {"precision": "int8"}}})
    table = ResultsTable.from_records(sweep, trials)
    assert table.base.latency_ms == 10
    assert split_gains(table)["t001"][0].speedup == 1.5


def test_split_gains_is_empty_until_the_baseline_is_measured(record_factory, trials):
    trials[0] = record_factory.create_trial("base", timings={})
    assert split_gains(ResultsTable.from_records(record_factory.create_sweep(), trials)) == {}
