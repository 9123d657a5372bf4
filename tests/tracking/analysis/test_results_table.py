import csv
import io
import math

import pytest

from tracking.analysis.results_table import ResultsTable
from tracking.reports.csv_report import write_csv


def list_trial_ids(rows):
    return [row.trial for row in rows]


def test_rows_list_finished_trials_with_baseline_first(record_factory):
    table = ResultsTable.from_records(
        record_factory.create_sweep(),
        [*record_factory.create_trials()[::-1], record_factory.create_unfinished_trial("t005", "running")],
    )
    assert list_trial_ids(table.rows) == ["base", "t004", "t003", "t002", "t001"]
    assert list_trial_ids(table.front) == ["t002", "t001", "base"]


@pytest.mark.parametrize(
    "changes", [{"status": "stopped"}, {"status": "failed"}, {"timings": {}}, {"score": math.nan}]
)
def test_pareto_front_requires_complete_finite_and_measured_trials(record_factory, changes):
    table = ResultsTable.from_records(
        record_factory.create_sweep(),
        [
            record_factory.create_trial("base"),
            record_factory.create_trial("t001", **{"score": 0.9, "ms": 1} | changes),
        ],
    )
    assert list_trial_ids(table.front) == ["base"]


def test_third_objective_extends_pareto_front(record_factory):
    trials = [
        record_factory.create_trial("t001", 0.8, 2, timings=record_factory.create_timings(9)),
        record_factory.create_trial("t002", 0.8, 5),
    ]
    three_objective_sweep = record_factory.create_sweep(objectives=("map50_95", "latency_ms", "params"))
    assert list_trial_ids(ResultsTable.from_records(record_factory.create_sweep(), trials).front) == ["t002"]
    assert list_trial_ids(ResultsTable.from_records(three_objective_sweep, trials).front) == ["t002", "t001"]


def build_rows(record_factory, latencies):
    """`latencies` has each trial's median and that of the baseline interleaved with it."""
    trials = [
        record_factory.create_trial(name, timings=record_factory.create_timings(*pair))
        for name, pair in latencies.items()
    ]
    return ResultsTable.from_records(record_factory.create_sweep(), trials).rows


def test_drift_correction_is_capped_at_ten_percent(record_factory):
    rows = build_rows(
        record_factory, {"base": (10, 10), "t001": (2, 10), "t002": (4.2, 10.5), "t003": (5.5, 12)}
    )
    assert [row.latency_ms for row in rows] == pytest.approx([10, 2, 4, 5])
    assert [row.speedup for row in rows] == pytest.approx([1, 5, 2.5, 2])
    assert rows[2].latency_p95_ms == pytest.approx(4.8)


@pytest.mark.parametrize(
    "other_latencies",
    [
        {"base": (3.5, 3.5), "t002": (2, 3.5)},
        {"base": (3.5, 3.5), "t002": (2, 7.5), "t003": (2, 7.7)},
        {"base": (7.6, 7.6), "t002": (2, 3.5)},
    ],
    ids=["one", "most", "the baseline's own"],
)
def test_stored_disturbed_measurements_are_not_rescaled(record_factory, other_latencies):
    base, disturbed, *_ = build_rows(record_factory, {"t001": (1.72, 7.6)} | other_latencies)
    assert (base.latency_ms, base.speedup) == pytest.approx((3.5, 1))
    assert (disturbed.latency_ms, disturbed.latency_p95_ms) == (1.72, None)
    assert disturbed.speedup == pytest.approx(3.5 / 1.72)


def test_noisy_p95_is_omitted(record_factory):
    timings = {
        name: timing.model_copy(update={"p95_ms": 45})
        for name, timing in record_factory.create_timings(10).items()
    }
    base = ResultsTable.from_records(
        record_factory.create_sweep(), [record_factory.create_trial("base", timings=timings)]
    ).base
    assert (base.latency_ms, base.latency_p95_ms) == (10, None)


def test_excluded_test_split_omits_test_score(record_factory):
    trials = record_factory.create_trials()
    assert ResultsTable.from_records(record_factory.create_sweep(), trials).base.test_map50_95 is not None
    sweep = record_factory.create_sweep(images={"train": 80, "val": 20})
    assert ResultsTable.from_records(sweep, trials).base.test_map50_95 is None


def test_later_measurements_do_not_change_reported_latency(record_factory):
    latencies_ms = set()
    for trial_count in (15, 20, 40):
        latencies = {f"t{index}": (5, 10 + index / 20) for index in range(trial_count)}
        latencies_ms.add(build_rows(record_factory, latencies)[0].latency_ms)
    assert len(latencies_ms) == 1


def test_shared_measurement_counts_once_in_baseline_latency(record_factory):
    timings = record_factory.create_timings(5, 12)
    trials = [record_factory.create_trial("base")]
    trials += [record_factory.create_trial(f"t{index}", timings=timings, shape="same") for index in range(3)]
    assert ResultsTable.from_records(record_factory.create_sweep(), trials).base.latency_ms == 10


def test_reference_has_metrics_but_is_excluded_from_pareto_front(record_factory):
    table = ResultsTable.from_records(
        record_factory.create_sweep(),
        [
            *record_factory.create_trials(),
            record_factory.create_trial("ref-1", 0.9, 1, reference="/m/small.pt"),
        ],
    )
    assert list_trial_ids(table.front) == ["t002", "t001", "base"]
    assert [(row.label, row.speedup, row.pareto) for row in table.references] == [("small.pt", 10, False)]


def test_resized_baseline_is_on_the_front_with_its_drop_from_the_baseline(sweep_directory, record_factory):
    resized = record_factory.create_trial(
        "base-32x64", 0.795, 4, imgsz=(32, 64), settings={"imgsz": "32x64"}, prune=None, curves={}
    )
    for trial in [*record_factory.create_trials(), resized]:
        sweep_directory.write_trial(trial)
    table = ResultsTable.from_records(record_factory.create_sweep(), sweep_directory.read_trials())
    assert [row.trial for row in table.front] == ["t002", "base-32x64", "base"]
    assert (table.rows[1].is_resized, table.rows[1].map_drop, table.rows[1].speedup) == (True, 0.005, 2.5)
    assert len(table.study.trials) == 4
    write_csv(sweep_directory, table)
    rows = list(csv.DictReader(io.StringIO(sweep_directory.csv.read().decode())))
    assert [(row["input_height"], row["input_width"]) for row in rows[:3]] == [
        ("64", "64"),
        ("32", "64"),
        ("64", "64"),
    ]


def test_empty_sweep_has_empty_table(record_factory):
    table = ResultsTable.from_records(record_factory.create_sweep(), [])
    assert (table.rows, table.base, table.front) == ((), None, [])


def test_csv_flattens_settings_and_escapes_formulas(sweep_directory, record_factory):
    formula_trial = record_factory.create_unfinished_trial(
        "t005", "failed", reason='=1+1, "quoted"\n船', settings={"finetune.lr": -1}
    )
    write_csv(
        sweep_directory,
        ResultsTable.from_records(
            record_factory.create_sweep(), [*record_factory.create_trials(), formula_trial]
        ),
    )
    rows = {row["trial"]: row for row in csv.DictReader(io.StringIO(sweep_directory.csv.read().decode()))}
    expected = {"status": "complete", "sparsity": "0.01", "schedule": "cosine", "ratio": "0.5", "align": "8"}
    expected |= {"ratio_reached": "0.52", "map50": "0.9", "map50_95": "0.79", "params": "500000"}
    expected |= {"gflops": "2.5", "latency_ms": "5.0", "target": "host CPU", "pareto": "True", "weights": ""}
    assert rows["t001"].items() >= expected.items()
    assert rows["t005"]["reason"] == "'" + formula_trial.reason
    assert rows["t005"]["finetune.lr"] == "-1"
