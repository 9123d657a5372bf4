import pytest

from slimcore.latency.agent.samples import LatencySamples


def test_preempted_runs_are_excluded_from_median_and_p95():
    samples = LatencySamples([7.6, 7.6, 3.5] * 20, [3.5] * 60)
    assert (samples.compute_median(), samples.compute_p95(), samples.compute_slowdown()) == (3.5, 3.5, 1)


def test_fully_preempted_samples_use_wall_time_and_report_a_slowdown():
    samples = LatencySamples([7.0] * 20, [3.5] * 20)
    assert (samples.compute_median(), samples.compute_slowdown()) == (7, 2)


def test_slowdown_without_cpu_times_ignores_a_single_outlier():
    assert LatencySamples([7.0, 7.0, 7.0, 3.5] * 20).compute_slowdown() == 2
    assert LatencySamples([3.5, *[7.0] * 79]).compute_slowdown() == 1


def test_coarse_cpu_clock_is_not_reported_as_preemption():
    assert LatencySamples([1.0] * 20, ([0.0] * 9 + [10.0]) * 2).compute_slowdown() == pytest.approx(1)
