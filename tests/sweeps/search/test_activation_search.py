"""The search over `activation`, on simulated trials in which ReLU has a known gain and cost."""

import dataclasses

import pytest

from tests.sweeps.search.test_size_selection import (
    BASE_SHAPE,
    Workload,
    create_warm_start,
    get_drop,
    get_latency_ms,
    pick_record,
)

DIMENSIONS = {"activation": ["keep", "relu"]}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReluWorkload(Workload):
    relu_speedup: float
    relu_drop: float
    shapes: tuple[str, ...] = (BASE_SHAPE,)

    def create_record(self, trial_id, settings, generator=None):
        workload = self
        if settings.get("activation") == "relu":
            workload = _ReluTrialWorkload(**dataclasses.asdict(self))
        return Workload.create_record(workload, trial_id, settings, generator)


class _ReluTrialWorkload(ReluWorkload):
    def compute_drop(self, shape, ratio):
        return super().compute_drop(shape, ratio) + self.relu_drop

    def compute_latency_ms(self, shape, ratio):
        return super().compute_latency_ms(shape, ratio) / self.relu_speedup


def count_relu_trials(records):
    return sum(record.settings["activation"] == "relu" for record in records)


@pytest.mark.parametrize("slot_count", [1, 2])
def test_search_moves_to_relu_if_it_is_faster_within_the_drop(slot_count):
    workload = ReluWorkload(relu_speedup=1.5, relu_drop=0.002)
    records = workload.run_sweep(
        10, slot_count=slot_count, limits={"max_map_drop": 0.02}, dimensions=DIMENSIONS
    )
    assert pick_record(records, 0.02).settings["activation"] == "relu"
    assert get_latency_ms(pick_record(records, 0.02)) < 0.8 * workload.get_min_latency_ms(0.02)


@pytest.mark.parametrize(("relu_speedup", "relu_drop"), [(1.3, 0.04), (1, 0.01)])
def test_search_tries_relu_and_leaves_it_if_it_gains_too_little(relu_speedup, relu_drop):
    workload = ReluWorkload(relu_speedup=relu_speedup, relu_drop=relu_drop)
    records = workload.run_sweep(10, limits={"max_map_drop": 0.02}, dimensions=DIMENSIONS)
    assert 0 < count_relu_trials(records) < 5
    assert get_latency_ms(pick_record(records, 0.02)) < 1.15 * workload.get_min_latency_ms(0.02)


def test_latency_limit_is_met_with_a_lower_ratio_under_relu():
    workload = ReluWorkload(relu_speedup=1.5, relu_drop=0.002)
    records = workload.run_sweep(8, limits={"max_latency_ms": 2.5}, dimensions=DIMENSIONS)
    best = min((record for record in records if get_latency_ms(record) <= 2.5), key=get_drop)
    assert best.settings["activation"] == "relu"
    assert workload.compute_latency_ms(BASE_SHAPE, best.settings["ratio"]) > 1.3 * 2.5


def test_warm_start_does_not_repeat_an_activation_that_its_priors_rejected():
    workload = ReluWorkload(relu_speedup=1, relu_drop=0.04)
    options = {"limits": {"max_map_drop": 0.02}, "dimensions": DIMENSIONS}
    warm_start = create_warm_start(workload.run_sweep(10, **options), 0.02)
    assert count_relu_trials(workload.run_sweep(2, warm_start=warm_start, **options)) == 0
