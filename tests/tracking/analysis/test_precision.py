"""Each target's results have the scores of the file in that target's precision."""

import csv
import io

import pytest

from slimcore.errors import SlimError
from slimcore.results import ConvertedEvaluation
from tracking.analysis.results_table import ResultsTable
from tracking.analysis.selection import explain_selection, select_model
from tracking.limits import Limits
from tracking.reports.csv_report import write_csv

INT8_SCORES = {"base": 0.79, "t001": 0.74, "t002": 0.745, "t003": 0.768}
INT8_TARGET = {"runtime": "openvino", "precision": "int8"}


@pytest.fixture
def create_records(record_factory):
    """The sweep's first target, `edge`, is INT8. `host CPU` is float32."""

    def create_records(target=INT8_TARGET, runtime="openvino"):
        sweep = record_factory.create_sweep(
            targets=("edge", "host CPU"), settings={"targets": {"edge": target, "host CPU": {}}}
        )
        trials = []
        for trial in record_factory.create_trials()[:4]:
            val = trial.measures.val.model_copy(update={"map50_95": INT8_SCORES[trial.id]})
            test = trial.measures.test.model_copy(update={"map50_95": 0.5})
            converted = {
                f"{target['runtime']}:int8": ConvertedEvaluation(val=val, test=test, runtime=runtime)
            }
            fields = {
                "measures": trial.measures.model_copy(update={"converted": converted}),
                "timings": dict.fromkeys(sweep.targets, trial.timings["host CPU"]),
            }
            trials.append(trial.model_copy(update=fields))
        return sweep, trials

    return create_records


def test_front_and_pick_follow_the_precision_of_each_target(create_records):
    tables = ResultsTable.build_per_target(*create_records())
    assert [row.trial for row in tables["edge"].front] == ["t002", "t003", "base"]
    assert [row.trial for row in tables["host CPU"].front] == ["t002", "t001", "base"]
    limits = Limits(max_map_drop=0.04)
    assert [select_model(table, limits).trial for table in tables.values()] == ["t003", "t001"]
    assert [table.precision_notice for table in tables.values()] == [None, None]


def test_drop_of_the_base_model_in_int8_is_measured_from_float32(create_records):
    table = ResultsTable.from_records(*create_records())
    base = table.base
    assert (base.score_precision, base.map50_95, base.map_drop, base.test_map50_95) == (
        "int8",
        0.79,
        0.01,
        0.5,
    )
    assert (base.float_map50_95, base.float_map_drop) == (0.8, 0)
    assert select_model(table, Limits(max_map_drop=0.01)).is_base
    with pytest.raises(SlimError, match="No model meets"):
        select_model(table, Limits(max_map_drop=0.005))


def test_csv_has_the_scores_of_both_precisions(create_records, sweep_directory):
    write_csv(sweep_directory, ResultsTable.from_records(*create_records()))
    row = list(csv.DictReader(io.StringIO(sweep_directory.csv.read().decode())))[1]
    columns = ("trial", "score_precision", "map50_95", "map_drop", "map50_95[host CPU]", "map_drop[host CPU]")
    assert [row[name] for name in columns] == ["t001", "int8", "0.74", "0.06", "0.79", "0.01"]


def test_latency_of_a_file_with_other_float_layers_is_not_used(create_records):
    sweep, trials = create_records()
    converted = trials[1].measures.converted
    converted["openvino:int8"] = converted["openvino:int8"].model_copy(
        update={"float_layers": ("model.1.conv",)}
    )
    tables = ResultsTable.build_per_target(sweep, trials)
    assert [row.trial for row in tables["edge"].rows_without_latency] == ["t001"]
    assert tables["host CPU"].rows_without_latency == []


@pytest.mark.parametrize(
    ("target", "runtime"),
    [
        ({"runtime": "tensorrt", "precision": "int8"}, "onnxruntime"),
        (INT8_TARGET | {"provider": "NPU"}, "openvino"),
    ],
)
def test_scores_from_another_runtime_or_device_have_a_notice(create_records, target, runtime):
    table = ResultsTable.from_records(*create_records(target, runtime))
    assert f"int8 scores on edge come from {runtime} on a worker's CPU" in table.precision_notice
    assert table.precision_notice in explain_selection(table, Limits(max_map_drop=1))


def test_records_without_int8_scores_keep_their_float32_scores_with_a_notice(create_records):
    sweep, trials = create_records()
    for trial in trials:
        trial.measures.converted.clear()
    table = ResultsTable.from_records(sweep, trials)
    assert (table.base.score_precision, table.base.map50_95, table.base.map_drop) == ("fp32", 0.8, 0)
    assert table.precision_notice.startswith("4 of 4 models have only float32 scores, but edge runs int8.")
