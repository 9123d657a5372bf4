import re

import pytest

from slimcore.errors import SlimError
from sweeps.search.bisection import get_target_drops
from tracking.analysis.baseline import diagnose_baseline
from tracking.analysis.results_table import ResultsTable
from tracking.analysis.selection import select_model
from tracking.limits import Limits


@pytest.mark.parametrize(
    ("score", "sweep_fields", "expected"),
    [
        (0.005, {}, "near zero"),
        (0.005, {"recorded_score": 0.006}, "near zero"),
        (0.05, {}, None),
        (0.15, {"recorded_score": 0.374}, "far below the 0.374"),
        (0.25, {"recorded_score": 0.374}, None),
        (0.561, {"recorded_score": 0.747, "task": "obb"}, None),
        (0.3, {"recorded_score": 0.747, "task": "obb"}, None),
        (0.2, {"recorded_score": 0.747, "task": "obb"}, "far below the 0.747"),
        (0.5, {"task": "classify"}, "chance for 2 classes"),
        (0.55, {"task": "classify", "recorded_score": 0.98}, "far below the 0.980"),
        (0.85, {"task": "classify", "recorded_score": 0.98}, None),
        (0.0, {"settings": {"min_baseline_score": 0}}, None),
        (0.4, {"settings": {"min_baseline_score": 0.5}}, "below min_baseline_score=0.5"),
    ],
)
def test_diagnose_baseline_applies_score_thresholds(record_factory, score, sweep_fields, expected):
    message = diagnose_baseline(
        record_factory.create_sweep(**sweep_fields), record_factory.create_trial("base", score)
    )
    if expected is None:
        assert message is None
    else:
        assert expected in message


def test_unmeasured_baseline_is_not_diagnosed(record_factory):
    assert diagnose_baseline(record_factory.create_sweep(), None) is None
    assert (
        diagnose_baseline(
            record_factory.create_sweep(), record_factory.create_unfinished_trial("base", "running")
        )
        is None
    )


def test_likely_causes_depend_on_the_sweep(record_factory):
    baseline = record_factory.create_trial("base", 0.0)
    message = diagnose_baseline(record_factory.create_sweep(imgsz=640, trained_imgsz=128), baseline)
    assert "imgsz is 640, but the model was trained at 128" in message
    assert "class ids" in message
    assert "imgsz" not in diagnose_baseline(
        record_factory.create_sweep(imgsz=128, trained_imgsz=128), baseline
    )
    from_scratch = record_factory.create_trial(
        "base", 0.0, curves={"base": record_factory.create_curves(3, 2)["finetune"]}
    )
    assert "base.epochs=2 is too few" in diagnose_baseline(record_factory.create_sweep(), from_scratch)


@pytest.mark.parametrize("score", [0.0, 0.005, 0.15])
def test_suggested_setting_accepts_the_baseline(record_factory, score):
    baseline = record_factory.create_trial("base", score)
    message = diagnose_baseline(record_factory.create_sweep(recorded_score=0.8), baseline)
    name, value = re.search(r"--set (\w+)=(\S+)$", message).groups()
    assert (
        diagnose_baseline(
            record_factory.create_sweep(recorded_score=0.8, settings={name: float(value)}), baseline
        )
        is None
    )


@pytest.mark.parametrize("limits", [{}, {"max_map_drop": 1}])
def test_select_model_rejects_invalid_baseline(record_factory, limits):
    table = ResultsTable.from_records(
        record_factory.create_sweep(),
        [record_factory.create_trial("base", 0.005), record_factory.create_trial("t001", 0.0, 2)],
    )
    with pytest.raises(SlimError, match="Likely causes"):
        select_model(table, Limits(**limits))


def test_default_drop_limit_is_relative_to_a_low_baseline(record_factory):
    trials = [
        record_factory.create_trial("base", 0.04),
        record_factory.create_trial("t001", 0.039, 5),
        record_factory.create_trial("t002", 0.031, 2),
    ]
    table = ResultsTable.from_records(record_factory.create_sweep(), trials)
    assert select_model(table, Limits()).trial == "t001"
    assert select_model(table, Limits(max_map_drop=0.01)).trial == "t002"
    explicit_sweep = record_factory.create_sweep(settings={"limits": {"max_map_drop": 0.01}})
    assert select_model(ResultsTable.from_records(explicit_sweep, trials), Limits()).trial == "t002"


def test_default_target_drops_are_relative_to_low_baseline():
    assert list(get_target_drops(Limits(), 0.8)) == [0.02, 0.01, 0.05]
    assert list(get_target_drops(Limits(), 0.04)) == pytest.approx([0.004, 0.002, 0.01])
    assert list(get_target_drops(Limits(max_map_drop=0.01), 0.04)) == [0.01]
