"""Limits on classes, object sizes, several targets and the test drop, through `select_model`."""

import csv
import io
import json
import shlex

import numpy as np
import pytest

import slimsweep
from slimcore.deployment_counts import BIN_COUNT, CountTables, pack_counts, unpack_counts
from slimcore.errors import SlimError
from slimsweep.cli import app
from tracking.analysis.deployment import find_restoring_threshold
from tracking.analysis.results_table import ResultsTable
from tracking.analysis.selection import explain_selection, select_model
from tracking.analysis.violations import find_violations
from tracking.limits import Limits
from tracking.reports.csv_report import write_csv

SHIPS = (1000, 0.8, {0.905: 900})
BUOYS = (86, 0.7, {0.905: 80})


@pytest.fixture
def create_records(record_factory):
    """A factory for a sweep in which t001 equals the baseline, and the faster t002 has the given results."""

    def create_records(buoys=BUOYS, sizes=((100, 90), (986, 890)), **sweep_fields):
        intact = ({"ship": SHIPS, "buoy": BUOYS}, ((100, 90), (986, 890)))
        return record_factory.create_sweep(**sweep_fields), [
            record_factory.create_detector_trial("base", 0.8, 10, *intact),
            record_factory.create_detector_trial("t001", 0.8, 5, *intact),
            record_factory.create_detector_trial("t002", 0.795, 2, {"ship": SHIPS, "buoy": buoys}, sizes),
        ]

    return create_records


def select_trial_id(records, target=None, **limits):
    return select_model(ResultsTable.from_records(*records, target), Limits.parse(limits)).trial


def write_records(directory, sweep, trials):
    directory.write_sweep(sweep)
    for trial in trials:
        directory.write_trial(trial)
    return directory.root.path


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "t002"),
        ({"buoys": (86, 0.7, {0.155: 80})}, "t001"),
        ({"buoys": (86, 0.7, {0.905: 53})}, "t001"),
        ({"buoys": (86, 0.7, {0.905: 54})}, "t002"),
        ({"buoys": (86, 0.4, {0.905: 80})}, "t001"),
        ({"sizes": ((100, 50), (986, 930))}, "t001"),
    ],
    ids=["intact", "AP without recall", "a third", "under a third", "AP", "small objects"],
)
def test_default_guard_rejects_a_drop_of_a_third(create_records, changes, expected):
    assert select_trial_id(create_records(**changes)) == expected
    assert select_trial_id(create_records(**changes), max_latency_ms=6, prefer="speed") == expected


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({"conf": 0.15}, "t002"),
        ({"conf": 0.16}, "t001"),
        ({"max_class_drop": 1}, "t002"),
        ({"max_map_drop": 1}, "t002"),
        ({"max_map_drop": 0.2}, "t001"),
        ({"max_class_drop": 1, "min_recall": {"buoy": 0.9}}, "t001"),
        ({"conf": 0.1, "min_recall": {"buoy": 0.93, "ship": 0.9}}, "t002"),
    ],
)
def test_limits_apply_at_the_requested_threshold(create_records, limits, expected):
    assert select_trial_id(create_records(buoys=(86, 0.7, {0.155: 80})), **limits) == expected


@pytest.mark.parametrize("buoys", [(86, 0.6, {0.905: 80}), (86, 0.7, {0.905: 72})], ids=["AP", "recall"])
def test_max_class_drop_is_absolute_and_has_no_noise_allowance(create_records, buoys):
    assert select_trial_id(create_records(buoys), max_class_drop=0.1) == "t002"
    assert select_trial_id(create_records(buoys), max_class_drop=0.09) == "t001"


def test_max_class_drop_keeps_the_guard_on_object_sizes(create_records):
    assert select_trial_id(create_records(sizes=((100, 0), (986, 980))), max_class_drop=0.1) == "t001"


def test_noise_in_80_classes_rarely_triggers_the_guard_but_a_lost_class_does(record_factory):
    random = np.random.default_rng(0)
    object_counts = [*random.integers(1, 30, 60).tolist(), *random.integers(30, 500, 20).tolist()]
    recalls = random.uniform(0.2, 0.9, 80)

    def create_noisy_trial(name, lost_class=None):
        classes = {}
        for index, (count, recall) in enumerate(zip(object_counts, recalls, strict=True)):
            found_count = 0 if index == lost_class else random.binomial(count, recall)
            classes[f"c{index}"] = (count, random.binomial(count, recall) / count, {0.905: found_count})
        return record_factory.create_detector_trial(name, 0.8, 10, classes)

    trials = [create_noisy_trial("base"), *(create_noisy_trial(f"t{index}") for index in range(100))]
    table = ResultsTable.from_records(
        record_factory.create_sweep(), [*trials, create_noisy_trial("lost", 79)]
    )
    *is_vetoed, is_lost_vetoed = (
        bool(find_violations(row, table.base_deployment, table.limits)) for row in table.rows[1:]
    )
    assert sum(is_vetoed) <= 5
    assert is_lost_vetoed


def test_explanation_names_the_model_that_the_guard_excluded(create_records):
    table = ResultsTable.from_records(*create_records(buoys=(86, 0.7, {})))
    assert explain_selection(table, Limits()).endswith(
        "t002 is excluded by the default guard on classes and object sizes: it has a drop of 0.931 in the "
        "recall of buoy (0.930 to 0.000, 86 objects in val). Pass --max-class-drop to accept that drop."
    )
    with pytest.raises(
        SlimError, match=r"--min-recall buoy=0.95; the closest is t001, with a recall of 0.930"
    ):
        select_model(table, Limits(min_recall={"buoy": 0.95}))


def test_sweep_limits_merge_with_overrides_by_class(create_records):
    limits = {"min_recall": {"buoy": 0.9}, "conf": 0.5, "max_class_drop": 1}
    records = create_records(buoys=(86, 0.7, {0.405: 80}), settings={"limits": limits})
    assert select_trial_id(records, min_recall={"ship": 0.5}) == "t001"
    assert select_trial_id(records, min_recall={"buoy": 0}) == "t002"
    assert select_trial_id(records, conf=0.4) == "t002"


@pytest.mark.parametrize(
    ("sweep_limits", "limits", "expected"),
    [
        ({}, {"max_latency_ms": 3}, "t002"),
        ({}, {"max_latency_ms": 7}, "t001"),
        ({}, {"max_latency_ms": 20}, "base"),
        ({}, {"max_gflops": 3}, "t001"),
        ({}, {"max_params": 7e5, "prefer": "speed"}, "t002"),
        ({}, {"max_map_drop": 0.1, "max_latency_ms": 7, "prefer": "accuracy"}, "t001"),
        ({}, {"max_latency_p95_ms": 5.5}, "t002"),
        ({"max_latency_ms": 3}, {}, "t002"),
        ({"max_latency_ms": 7}, {"max_map_drop": 0.1}, "t002"),
        ({"max_map_drop": 0.1}, {"max_latency_ms": 7}, "t002"),
        ({"max_latency_ms": 7, "prefer": "speed"}, {}, "t002"),
    ],
)
def test_size_limit_alone_selects_the_most_accurate_model_that_fits(
    record_factory, sweep_limits, limits, expected
):
    sweep = record_factory.create_sweep(settings={"limits": sweep_limits})
    assert select_trial_id((sweep, record_factory.create_trials()), **limits) == expected


@pytest.fixture
def create_two_target_records(record_factory):
    """On the target `pi`, t003 is faster than t001, and t002 has no measurement."""

    def create_records(**limits):
        trials = record_factory.create_trials()
        for index, latency_ms in ((0, 40), (1, 30), (3, 15)):
            trials[index].timings["pi"] = record_factory.create_timings(latency_ms, 40)["host CPU"]
        return record_factory.create_sweep(targets=("host CPU", "pi"), settings={"limits": limits}), trials

    return create_records


@pytest.mark.parametrize(
    ("sweep_limits", "target", "limits", "expected"),
    [
        ({}, None, {"max_latency_ms": {"host CPU": 7, "pi": 35}}, "t001"),
        ({}, None, {"max_latency_ms": ["host CPU=7", "pi=20"]}, "t003"),
        ({}, None, {"max_latency_ms": 7, "max_latency_p95_ms": {"pi": 35}}, "t003"),
        ({}, None, {"max_latency_ms": {"pi": 35}, "prefer": "speed"}, "t001"),
        ({"max_latency_ms": {"pi": 20}}, None, {"max_latency_ms": 7}, "t003"),
        ({"max_latency_ms": 7}, None, {"max_latency_ms": {"pi": 50}}, "t001"),
        ({"max_latency_ms": {"host CPU": 7}}, "pi", {}, "t001"),
        ({"max_latency_ms": 1}, "pi", {"max_latency_ms": 20}, "t003"),
    ],
)
def test_latency_limits_apply_to_each_named_target(
    create_two_target_records, sweep_limits, target, limits, expected
):
    assert select_trial_id(create_two_target_records(**sweep_limits), target, **limits) == expected


def test_noisy_p95_does_not_satisfy_its_limit(record_factory):
    trials = record_factory.create_trials()
    trials[2].timings["host CPU"] = trials[2].timings["host CPU"].model_copy(update={"p95_ms": 9})
    with pytest.raises(SlimError, match=r"--max-latency-p95-ms 3; the closest is t001, with a p95 of 6\.000"):
        select_trial_id((record_factory.create_sweep(), trials), max_latency_p95_ms=3)


def test_value_in_an_error_is_a_limit_that_the_closest_model_satisfies(record_factory):
    records = record_factory.create_sweep(), [record_factory.create_trial("base", ms=1.0004)]
    records[1][0].timings.update(record_factory.create_timings(1.0004, 1.0004))
    with pytest.raises(SlimError, match=r"with 1\.001 ms"):
        select_trial_id(records, max_latency_ms=1)
    assert select_trial_id(records, max_latency_ms=1.001) == "base"


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"min_recall": {"bouy": 0.9}}, "Did you mean `buoy`"),
        ({"min_recall": {"raft": 0.9}}, "`raft`, which has no objects in val. Use one of: ship, buoy"),
        ({"min_recall": 0.9}, "CLASS=X"),
        ({"min_recall": ["buoy"]}, "CLASS=X"),
        ({"min_recall": ["buoy=90"]}, "min_recall.*less than or equal to 1"),
        ({"min_recall": {"buoy": True}}, "not a boolean"),
        ({"max_latency_ms": {"orin": 4}}, "target `orin`.*host CPU"),
        ({"max_latency_ms": {"host CPU": 0}}, "max_latency_ms.*greater than 0"),
        ({"max_latency_ms": ["fast"]}, "`max_latency_ms` is 'fast'.*number"),
        ({"max_latency_ms": ["5", "pi=4"]}, "NAME=NUMBER"),
        ({"max_latency_p95_ms": "nan"}, "max_latency_p95_ms"),
        ({"conf": 0.255}, "multiple of 0.01"),
        ({"conf": 0}, "conf.*0.01"),
        ({"prefer": "size"}, "'speed' or 'accuracy'"),
    ],
)
def test_invalid_limit_names_the_cause(create_records, limits, message):
    with pytest.raises(SlimError, match=message):
        select_trial_id(create_records(objects={"ship": 1000, "buoy": 86, "raft": 0}), **limits)


def test_formatted_flags_reproduce_the_limits(record_factory, sweep_directory, capsys):
    name = "-a b=c.d'"
    sweep = record_factory.create_sweep(class_names=(name,))
    trials = [
        record_factory.create_detector_trial(i, 0.8, ms, {name: BUOYS})
        for i, ms in [("base", 10), ("t001", 5)]
    ]
    limits = Limits(max_latency_ms={"host CPU": 6}, min_recall={name: 0.5}, conf=0.3, prefer="speed")
    flags = limits.format_cli_flags()
    app(["pick", write_records(sweep_directory, sweep, trials), *shlex.split(flags)], standalone_mode=False)
    assert f"t001 is the fastest model on host CPU within {flags}." in capsys.readouterr().out


def test_pick_prints_drops_with_standard_errors_and_warnings(create_records, sweep_directory, capsys):
    sweep, trials = create_records(buoys=(86, 0.7, {0.155: 80}))
    for index, (score, folds) in {0: (0.8, (0.8, 0.8)), 2: (0.7, (0.69, 0.71))}.items():
        measures = trials[index].measures
        test = measures.test.model_copy(update={"map50_95": score, "folds": folds})
        trials[index] = trials[index].model_copy(
            update={"measures": measures.model_copy(update={"test": test})}
        )
    command = ["pick", write_records(sweep_directory, sweep, trials), "--max-class-drop=1"]
    app([*command, "--min-recall=ship=0.9"], standalone_mode=False)
    output = capsys.readouterr().out
    for expected in (
        "0.0050 on val (standard error 0.0080), 0.1000 on test (standard error 0.0100)",
        "At conf 0.25: mean precision 0.500 (base 1.000), mean recall 0.450 (base 0.915)",
        "Recall of ship: 0.900 (base 0.900)",
        "Warning: On the test split, t002 has a drop of 0.1000",
        "Warning: t002 has a drop of 0.931 in the recall of buoy",
    ):
        assert expected in output

    app([*command, "--max-map-drop=0.09", "--conf=0.1", "--json"], standalone_mode=False)
    picked = json.loads(capsys.readouterr().out)
    assert picked["deployment"]["classes"]["buoy"] == pytest.approx(
        {"objects": 86, "recall": 80 / 86, "precision": 80 / 90, "ap": 0.7}
    )
    assert (picked["test_map_drop"], picked["latency_disturbed"]) == (0.1, False)
    assert not any("t002" in warning for warning in picked["warnings"])


def test_sweep_without_recall_is_guarded_by_ap_and_says_so(record_factory, sweep_directory):
    sweep = record_factory.create_sweep(objects={"ship": 500, "buoy": 100})
    trials = record_factory.create_trials()[:3]
    val = trials[2].measures.val.model_copy(update={"per_class": (("ship", 0.9), ("buoy", 0.1))})
    trials[2] = trials[2].model_copy(update={"measures": trials[2].measures.model_copy(update={"val": val})})
    warnings = []
    row = slimsweep.pick(
        write_records(sweep_directory, sweep, trials), max_map_drop=0.05, warn=warnings.append
    )
    assert row.trial == "t001"
    assert warnings[0].startswith("Recall by class and by object size was not checked")
    with pytest.raises(SlimError, match="no recall measurement for buoy"):
        select_trial_id((sweep, trials), min_recall={"buoy": 0.1})


def test_csv_has_recall_columns_and_flags_a_disturbed_latency(
    create_records, record_factory, sweep_directory
):
    sweep, trials = create_records(buoys=(86, 0.7, {0.905: 43}))
    trials[2].timings.update(record_factory.create_timings(6, 30))
    write_csv(sweep_directory, ResultsTable.from_records(sweep, trials))
    rows = list(csv.DictReader(io.StringIO(sweep_directory.csv.read().decode())))
    assert [row["latency_disturbed"] for row in rows] == ["False", "False", "True"]
    columns = ("conf", "mean_recall", "class_recall[buoy]", "class_precision[buoy]", "size_recall[small]")
    assert [rows[2][name] for name in columns] == ["0.25", "0.7", "0.5", "1.0", "0.9"]


def test_restoring_threshold_is_the_highest_with_the_baseline_recall(create_records):
    for true_positives, expected in (
        ({0.905: 80}, 0.25),
        ({0.905: 40, 0.125: 40}, 0.12),
        ({0.905: 79}, None),
    ):
        sweep, trials = create_records(buoys=(86, 0.7, true_positives))
        baseline = ResultsTable.from_records(sweep, trials).base_deployment
        thresholds = [
            find_restoring_threshold(trials[2].measures.val, baseline, name) for name in (None, "buoy")
        ]
        assert thresholds == [expected, expected]


def test_counts_of_80_classes_are_small_and_classes_of_one_name_are_summed():
    random = np.random.default_rng(0)
    # As many detections as a small detector has on COCO's val split.
    false_rates = 2000 / np.arange(1, BIN_COUNT + 1) ** 1.5
    bins = CountTables(
        random.poisson(4, (BIN_COUNT, 80)),
        random.poisson(false_rates[:, None], (BIN_COUNT, 80)),
        random.poisson(80, (BIN_COUNT, 4)),
    )
    counts = pack_counts([*map(str, range(79)), "0"], [450] * 80, [9000] * 4, bins)
    assert len(counts.model_dump_json()) < 16_000
    assert counts.class_objects[:2] == (900, 450)
    false_positives = unpack_counts(counts).false_positives[25]
    assert false_positives[0] == bins.false_positives[25:, [0, 79]].sum()
    assert false_positives[1:].tolist() == bins.false_positives[25:, 1:79].sum(0).tolist()
