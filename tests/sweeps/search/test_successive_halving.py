import pytest

from slimcore.results import EpochMetrics, LatencyMeasurement, PruneReport
from sweeps.search.successive_halving import check_pareto_rank, list_rung_epochs
from tracking.records import StopReason, TrialRecord


def create_trial_at_rung(trial_id, score, cost, latency_ms=None, final_score=None):
    curve = [EpochMetrics(epoch=1, values={}), EpochMetrics(epoch=2, values={"map50_95": score})]
    if final_score:
        curve.append(EpochMetrics(epoch=3, values={"map50_95": final_score}))
    report = PruneReport(measure="flops", ratio_reached=1 - cost, safe_gamma=0, safe_ratio=0, layers=())
    environment = {"device": "", "runtime": "", "precision": "", "threads": 1}
    timings = (
        {
            "cpu": LatencyMeasurement(
                median_ms=latency_ms, p95_ms=latency_ms, base_median_ms=9, runs=1, **environment
            )
        }
        if latency_ms
        else {}
    )
    return TrialRecord(
        id=trial_id, status="running", started=0, curves={"finetune": curve}, prune=report, timings=timings
    )


PEERS = [
    create_trial_at_rung("large", 0.6, 0.5, 5, final_score=0.9),
    create_trial_at_rung("small", 0.4, 0.2, 2, final_score=0.8),
]


@pytest.mark.parametrize(("shape", "is_stopped"), [("64x64", True), ("32x32", False)])
def test_unmeasured_cost_includes_the_input_shape(shape, is_stopped):
    def set_shape(trial, imgsz):
        return trial.model_copy(update={"settings": {"imgsz": imgsz}})

    trial, peers = (
        set_shape(create_trial_at_rung("t", 0.3, 0.6), shape),
        [set_shape(p, "64x64") for p in PEERS],
    )
    assert bool(check_pareto_rank(trial, peers, 2, "cpu")) == is_stopped


@pytest.mark.parametrize(("epochs", "expected"), [(1, []), (2, [1]), (5, [2, 3]), (64, [16, 32])])
def test_rungs_are_at_a_quarter_and_half_of_the_epochs(epochs, expected):
    assert list_rung_epochs(epochs) == expected


@pytest.mark.parametrize(
    ("score", "cost", "is_stopped"),
    [(0.1, 0.1, False), (0.1, 0.198, True), (0.5, 0.3, False), (0.398, 0.3, False), (0.3, 0.3, True)],
)
def test_trial_stops_only_if_dominated_by_more_than_noise(score, cost, is_stopped):
    assert bool(check_pareto_rank(create_trial_at_rung("t", score, cost), PEERS, 2, "cpu")) == is_stopped


def test_a_draft_is_neither_ranked_nor_a_peer():
    drafts = [
        trial.model_copy(update={"draft": 2}) for trial in (create_trial_at_rung("t", 0.3, 0.3), *PEERS)
    ]
    assert check_pareto_rank(drafts[0], PEERS, 2, "cpu") is None
    assert check_pareto_rank(create_trial_at_rung("t", 0.3, 0.3), drafts[1:], 2, "cpu") is None


def test_measured_latency_counts_once_every_peer_has_it():
    verdict = check_pareto_rank(create_trial_at_rung("t", 0.5, 0.1, latency_ms=6), PEERS, 2, "cpu")
    assert verdict == (
        StopReason.DOMINATED,
        "0.500 at fine-tuning epoch 2, where large had 0.600 and is no slower",
    )


def test_trial_continues_with_too_few_peers_or_in_the_better_half():
    assert check_pareto_rank(create_trial_at_rung("t", 0.1, 0.9), PEERS[:1], 2, "cpu") is None
    worse = [create_trial_at_rung(f"w{index}", 0.1, 0.9) for index in range(3)]
    assert check_pareto_rank(create_trial_at_rung("t", 0.3, 0.3), PEERS + worse, 2, "cpu") is None


def test_peer_without_latency_does_not_disable_ranking_by_latency():
    trial = create_trial_at_rung("t", 0.3, 0.6, latency_ms=1)
    unmeasured = create_trial_at_rung("stopped", 0.35, 0.3)
    assert check_pareto_rank(trial, [*PEERS, unmeasured], 2, "cpu") is None
    assert check_pareto_rank(trial.model_copy(update={"timings": {}}), [*PEERS, unmeasured], 2, "cpu")
