"""A target's profile, on a sweep whose trials were pruned without it."""

import pytest

from slimcore.errors import LimitError
from slimcore.results import LevelChange
from sweeps.release.options import ReleaseOptions
from sweeps.release.plan import select_trial
from tracking.analysis.results_table import ResultsTable
from tracking.analysis.selection import explain_selection, select_model
from tracking.limits import Limits

PROFILE_NAMES = ("none", "rknn", "hailo", "coral", "imx500")
LEVELS = LevelChange(removed=("P5",), kept=("P3", "P4"), object_sizes=(4, 20))


def create_records(record_factory):
    """t001 lost a level, t002 a block, and t003 only channels. Each target is named after its profile."""
    reports = {
        "t001": (2, {"levels": LEVELS}),
        "t002": (4, {"removed_blocks": ("model.4.m.1",)}),
        "t003": (6, {}),
    }
    trials = [record_factory.create_trial("base")]
    for name, (ms, fields) in reports.items():
        trials.append(
            record_factory.create_trial(name, 0.8, ms, prune=record_factory.create_prune_report(**fields))
        )
    trials = [
        trial.model_copy(update={"timings": dict.fromkeys(PROFILE_NAMES, trial.timings["host CPU"])})
        for trial in trials
    ]
    settings = {"targets": {name: {"profile": name} for name in PROFILE_NAMES}}
    return record_factory.create_sweep(targets=PROFILE_NAMES, settings=settings), trials


@pytest.mark.parametrize(
    ("target", "expected"),
    [("none", "t001"), ("rknn", "t002"), ("hailo", "t002"), ("coral", "t002"), ("imx500", "t003")],
)
def test_pick_release_and_front_exclude_models_that_violate_the_profile(record_factory, target, expected):
    sweep, trials = create_records(record_factory)
    table = ResultsTable.from_records(sweep, trials, target)
    assert select_model(table, Limits()).trial == expected
    assert select_trial(sweep, trials, ReleaseOptions(target=target), Limits()).trial.id == expected
    assert [row.trial for row in table.front] == [expected]
    assert [row.trial for row in table.measured] == ["t001", "t002", "t003", "base"]
    assert table.eligible_rows[0].trial == expected
    assert ("excluded by the profile" in explain_selection(table, Limits())) == (target != "none")


def test_release_refuses_a_named_trial_that_violates_the_profile(record_factory):
    sweep, trials = create_records(record_factory)
    with pytest.raises(LimitError, match=r"violates the profile of imx500.*the blocks model\.4\.m\.1"):
        select_trial(sweep, trials, ReleaseOptions(target="imx500", trial="t002"), Limits())


def test_errors_name_the_profile_if_only_an_excluded_model_would_qualify(record_factory):
    sweep, trials = create_records(record_factory)
    with pytest.raises(
        LimitError, match=r"profile of rknn: 1, such as t001\. Pruning removed the detection levels P5"
    ):
        select_model(ResultsTable.from_records(sweep, trials, "rknn"), Limits(max_latency_ms=3))
    with pytest.raises(
        LimitError, match="no optimized model with a latency measurement meets the target's profile"
    ):
        select_trial(sweep, trials[:2], ReleaseOptions(target="rknn"), Limits())
