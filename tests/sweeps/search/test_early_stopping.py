import json

import pytest

from slimcore.results import EpochMetrics, LatencyMeasurement, ModelSize, PruneReport
from sweeps.config.schema import SweepSettings
from sweeps.search.early_stopping import EarlyStoppingPolicy
from tracking.analysis.latency_drift import get_baseline_latency
from tracking.records import StopReason, TrialRecord

BASELINE_MS = 10


def create_trial(latency_ms, baseline_ms=BASELINE_MS):
    timings = {}
    if latency_ms:
        environment = {"device": "", "runtime": "", "precision": "", "threads": 1}
        timings["host CPU"] = LatencyMeasurement(
            median_ms=latency_ms, p95_ms=latency_ms, base_median_ms=baseline_ms, runs=1, **environment
        )
    size = ModelSize(params=1000, gflops=2)
    return TrialRecord(id="t001", status="running", started=0, timings=timings, size=size)


def create_policy(**settings):
    return EarlyStoppingPolicy.from_settings(SweepSettings(model="m", data="d", **settings))


def read_format_1_record(trial, **fields):
    """Return `trial` with `fields`, read from the JSON of slimsweep 0.1.0, which has no `stop_reason`."""
    return TrialRecord.model_validate_json(json.dumps(trial.model_dump(exclude={"stop_reason"}) | fields))


@pytest.mark.parametrize(
    ("trial", "settings", "expected"),
    [
        (create_trial(9.9), {}, None),
        (create_trial(None), {"limits": {"max_latency_ms": 1}}, None),
        (
            create_trial(10.1),
            {},
            (StopReason.NO_SPEEDUP, "the pruned model is no faster than the base model on host CPU"),
        ),
        (create_trial(21, baseline_ms=20), {}, None),
        (create_trial(10.1), {"stop_early": False}, None),
        (create_trial(10.1), {"objectives": ["params"]}, None),
        (create_trial(10.1), {"targets": {"host CPU": {}, "wide": {"threads": 2}}}, None),
        (
            create_trial(6),
            {"limits": {"max_latency_ms": 5}},
            (StopReason.LIMIT_EXCEEDED, "the pruned model takes 6 ms, over --max-latency-ms 5"),
        ),
        (create_trial(6, baseline_ms=20), {"limits": {"max_latency_ms": 5}}, None),
        (create_trial(4.8, baseline_ms=8), {"limits": {"max_latency_ms": 5}}, None),
        (
            create_trial(None),
            {"limits": {"max_params": 999}},
            (StopReason.LIMIT_EXCEEDED, "the pruned model has 1,000 parameters, over --max-params 999"),
        ),
        (create_trial(5), {"limits": {"max_params": 1000, "max_gflops": 2, "max_map_drop": 0}}, None),
    ],
)
def test_check_pruned_model_applies_size_and_latency_rules(trial, settings, expected):
    baseline = create_trial(BASELINE_MS).model_copy(update={"id": "base"})
    baseline_ms = get_baseline_latency([baseline, trial], "host CPU")
    assert create_policy(**settings).check_pruned_model(trial, {"host CPU": baseline_ms}) == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"reason": "its cut takes 6 ms, over --max-latency-ms 5"}, StopReason.LIMIT_EXCEEDED),
        ({"reason": "its cut is no faster than the base model on pi"}, StopReason.NO_SPEEDUP),
        ({"reason": "0.100 at epoch 2, where t002 had 0.500 and is no slower"}, StopReason.DOMINATED),
        ({"reason": "it was interrupted", "reference": "/other.pt"}, StopReason.REFERENCE_REMOVED),
        ({"reason": "its cut", "status": "failed"}, None),
    ],
)
def test_format_1_reason_is_migrated_and_its_text_is_kept(fields, expected):
    record = read_format_1_record(create_trial(6), **{"status": "stopped"} | fields)
    assert (record.stop_reason, record.reason) == (expected, fields["reason"])
    assert TrialRecord.model_validate_json(json.dumps(record.model_dump())) == record


@pytest.mark.parametrize(
    ("reason", "limit_ms", "expected"),
    [("its cut takes 6 ms", 7, True), ("its cut takes 6 ms", 5, False), ("0.1 at epoch 2", 7, False)],
)
def test_should_requeue_only_a_trial_whose_limit_was_relaxed(reason, limit_ms, expected):
    record = read_format_1_record(create_trial(6), status="stopped", reason=reason)
    assert (
        create_policy(limits={"max_latency_ms": limit_ms}).should_requeue(record, {"host CPU": BASELINE_MS})
        == expected
    )


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({"max_latency_ms": {"pi": 25}}, "takes 30 ms on pi, over --max-latency-ms pi=25"),
        ({"max_latency_ms": {"pi": 35, "host CPU": 7}}, None),
        ({"max_latency_p95_ms": {"pi": 35}}, "has a 95th percentile of 40 ms on pi"),
        ({"max_latency_p95_ms": 7}, None),
    ],
)
def test_latency_limit_applies_to_the_target_that_it_names(limits, expected):
    trial = create_trial(6)
    measurement = create_trial(30, baseline_ms=50).timings["host CPU"].model_copy(update={"p95_ms": 40})
    trial = trial.model_copy(update={"timings": trial.timings | {"pi": measurement}})
    policy = create_policy(limits=limits, targets={"host CPU": {}, "pi": {}})
    verdict = policy.check_pruned_model(trial, {"host CPU": BASELINE_MS, "pi": 50})
    assert expected in verdict.message if expected else verdict is None


def test_needs_latency_only_if_it_could_stop_the_trial():
    trial = create_trial(None)
    assert create_policy().needs_latency(trial)
    assert not create_policy(stop_early=False).needs_latency(trial)
    assert create_policy(stop_early=False, limits={"max_latency_ms": 5}).needs_latency(trial)


@pytest.mark.parametrize(("peer_evaluator", "is_stopped"), [("new", True), ("old", False), (None, False)])
def test_check_rung_compares_only_scores_of_one_evaluator(peer_evaluator, is_stopped):
    def create_scored_trial(trial_id, score, evaluator):
        curve = (EpochMetrics(epoch=1, values={"map50_95": score}, evaluator=evaluator),)
        report = PruneReport(measure="flops", ratio_reached=0.5, safe_gamma=0, safe_ratio=0, layers=())
        return TrialRecord(id=trial_id, status="running", started=0, curves={"finetune": curve}, prune=report)

    peers = [create_scored_trial(trial_id, 0.7, peer_evaluator) for trial_id in ("a", "b")]
    verdict = create_policy(finetune={"epochs": 4}).check_rung(create_scored_trial("t", 0.5, "new"), peers, 1)
    assert bool(verdict) == is_stopped
