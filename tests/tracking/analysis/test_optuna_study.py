import csv
import io
import logging
import pickle
import subprocess
import sys

import optuna
import pytest

from slimcore.errors import SlimError
from tracking.analysis.results_table import ResultsTable
from tracking.reports.csv_report import write_csv


@pytest.fixture
def records(record_factory):
    return [
        *record_factory.create_trials(),
        record_factory.create_unfinished_trial("t005", "stopped", reason="dominated"),
        record_factory.create_unfinished_trial("t006", "running"),
        record_factory.create_trial("t007", 0.9, 1, timings={}, settings={"ratio": 0, "mode": "layers"}),
        record_factory.create_trial("ref-1", 0.9, 1, reference="/m/small.pt", settings={}),
    ]


def list_best_trial_ids(study):
    return [trial.user_attrs["trial"] for trial in study.best_trials]


def test_study_has_settings_objectives_and_states_of_searched_trials(record_factory, records):
    study = ResultsTable.from_records(record_factory.create_sweep(), records).study
    assert study.metric_names == ["map50_95", "latency_ms"]
    expected_states = ["COMPLETE", "COMPLETE", "COMPLETE", "FAIL", "PRUNED", "RUNNING", "FAIL"]
    assert [trial.state.name for trial in study.trials] == expected_states
    assert [trial.params for trial in study.trials] == [record.settings for record in records[1:-1]]
    assert [trial.values for trial in study.trials[:3]] == [[0.79, 5], [0.75, 2], [0.77, 6]]
    assert study.trials[0].duration.total_seconds() == 60
    assert study.trials[4].user_attrs["reason"] == "dominated"
    assert list_best_trial_ids(study) == ["t001", "t002"]
    assert optuna.visualization.plot_pareto_front(study).layout.yaxis.title.text == "latency_ms"


def test_study_constraints_are_the_explicit_limits_of_its_target(record_factory, records):
    limits = {"max_latency_ms": 4, "max_map_drop": 0.06}
    sweep = record_factory.create_sweep(targets=("host CPU", "pi"), settings={"limits": limits})
    timings = records[1].timings | {"pi": record_factory.create_timings(8)["host CPU"]}
    records[1] = records[1].model_copy(update={"timings": timings})

    study = ResultsTable.from_records(sweep, records).study
    assert study.trials[0].constraints == pytest.approx({"max_latency_ms": 1, "max_map_drop": -0.05})
    assert list_best_trial_ids(study) == ["t002"]
    trial = ResultsTable.from_records(sweep, records, "pi").study.trials[0]
    assert (trial.values, list(trial.constraints)) == ([0.79, 8], ["max_map_drop"])


def test_study_constraints_cover_named_targets_and_classes(record_factory, records):
    limits = {"max_latency_ms": {"pi": 6}, "max_latency_p95_ms": 5, "max_class_drop": 0.02}
    sweep = record_factory.create_sweep(targets=("host CPU", "pi"), settings={"limits": limits})
    timings = records[1].timings | {"pi": record_factory.create_timings(8)["host CPU"]}
    records[1] = records[1].model_copy(update={"timings": timings})
    first, second = ResultsTable.from_records(sweep, records).study.trials[:2]
    expected = {"max_latency_ms[pi]": 2, "max_latency_p95_ms": 1, "class_limits": 0}
    assert first.constraints == pytest.approx(expected)
    assert second.constraints["class_limits"] == 2


def test_study_includes_additional_objectives(record_factory, records):
    sweep = record_factory.create_sweep(objectives=("map50_95", "latency_ms", "params"))
    study = ResultsTable.from_records(sweep, records).study
    assert [direction.name for direction in study.directions] == ["MAXIMIZE", "MINIMIZE", "MINIMIZE"]
    assert study.trials[0].values == [0.79, 5, 500_000]


def test_empty_sweep_has_empty_study_and_data_frame(record_factory):
    table = ResultsTable.from_records(record_factory.create_sweep(), [])
    assert table.study.trials == []
    assert table.to_pandas()["latency_ms"].empty


def test_study_changes_neither_serialization_nor_optuna_verbosity(record_factory, records):
    optuna.logging.set_verbosity(logging.INFO)
    table = ResultsTable.from_records(record_factory.create_sweep(), records)
    expected_json = table.model_dump_json()
    assert table.study is table.study
    assert optuna.logging.get_verbosity() == logging.INFO
    assert table.model_dump_json() == expected_json
    assert pickle.loads(pickle.dumps(table)) == table

    deserialized = ResultsTable.model_validate_json(expected_json)
    assert deserialized == table
    with pytest.raises(SlimError, match=r"slimsweep\.results"):
        deserialized.study  # noqa: B018


def test_optuna_and_pandas_are_imported_on_first_use(sweep_directory, record_factory, records):
    sweep_directory.write_sweep(record_factory.create_sweep())
    for record in records:
        sweep_directory.write_trial(record)
    script = """if True:
        import sys, slimsweep
        table = slimsweep.results(sys.argv[1])
        assert not {"optuna", "pandas", "torch"} & sys.modules.keys()
        print(len(table.study.trials))
        assert not {"ray", "torch"} & sys.modules.keys()
    """
    command = [sys.executable, "-c", script, sweep_directory.root.path]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr) == (0, "7\n", "")


def test_data_frame_has_csv_columns_and_unescaped_text(sweep_directory, record_factory, records):
    timings = records[1].timings | {"pi": record_factory.create_timings(8)["host CPU"]}
    records[1] = records[1].model_copy(update={"timings": timings, "reason": "=1+1"})
    table = ResultsTable.from_records(record_factory.create_sweep(), records)
    write_csv(sweep_directory, table)
    header, *csv_rows = csv.reader(io.StringIO(sweep_directory.csv.read().decode()))

    frame = table.to_pandas()
    assert list(frame.columns) == header
    assert list(frame["trial"]) == [row[0] for row in csv_rows]
    assert list(frame.loc[1, ["ratio", "latency_ms", "latency_ms[pi]", "reason"]]) == [0.5, 5, 8, "=1+1"]
