import pytest

from sweeps.search.extension import select_trial_to_extend
from sweeps.search.history import Configuration, Observation


def create_trial(map_drop, log_latency_ratio, **fields):
    configuration = Configuration.from_settings({"ratio": 0.5})
    return Observation(
        configuration=configuration, map_drop=map_drop, log_latency_ratio=log_latency_ratio, **fields
    )


TRIALS = {
    "accurate": create_trial(0.0, -1),
    "pick": create_trial(0.015, -2),
    "far": create_trial(0.05, -3),
    "running": create_trial(None, -4, is_running=True),
}


@pytest.mark.parametrize(
    ("other_trial", "expected"),
    [
        (create_trial(0.024, -2.3), "other"),
        (create_trial(0.024, -2.01), "pick"),
        (create_trial(0.04, -2.3), "pick"),
        (create_trial(0.024, -2.3, meets_class_limits=False), "pick"),
    ],
)
def test_faster_near_miss_is_extended_and_otherwise_the_pick(other_trial, expected):
    assert select_trial_to_extend(TRIALS | {"other": other_trial}, {0.02: 1}, 0.02) == expected


def test_most_accurate_trial_that_fits_is_extended_without_a_target_drop():
    too_slow = create_trial(-0.01, -0.5, meets_size_limits=False)
    assert select_trial_to_extend(TRIALS | {"too slow": too_slow}, {}, 0.02) == "accurate"


def test_nothing_is_extended_if_every_trial_is_far_from_the_target():
    assert select_trial_to_extend({"far": TRIALS["far"]}, {0.02: 1}, 0.02) is None
