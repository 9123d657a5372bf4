import numpy as np
import pytest

from slimcore.latency import layer_model
from slimcore.latency.agent.samples import LatencySamples
from slimcore.latency.client import TargetClient
from slimcore.latency.target import Target

RATES = np.array([2e-3, 1e-8, 3e-8, 2e-8, 1e-7, 5e-3, 1e-7])


@pytest.mark.parametrize("block_size", [1, 8, 16, 32])
def test_fit_recovers_block_size_and_rates_from_noisy_samples(block_size, monkeypatch):
    noise = np.random.default_rng(1).normal(1, 0.02, layer_model.PROBE_COUNT)
    times = [
        LatencySamples([probe.compute_features(block_size) @ RATES * noise_factor])
        for probe, noise_factor in zip(layer_model._sample_probes(128), noise, strict=True)
    ]
    monkeypatch.setattr(TargetClient, "collect_samples", lambda *_: times)
    latency_model = layer_model.measure_layer_latency_model(TargetClient(Target()), 128)
    assert latency_model.block == block_size
    assert latency_model.rates[1] == pytest.approx(RATES[1], rel=0.1)


@pytest.mark.parametrize(("loaded_count", "expected_count"), [(0, 1), (1, 2), (9, 3)])
def test_probes_are_repeated_under_load_and_preemption_does_not_bias_the_fit(
    loaded_count, expected_count, monkeypatch
):
    costs = [probe.compute_features(8) @ RATES for probe in layer_model._sample_probes(128)]
    calls = []

    def collect_samples(*_):
        calls.append(None)
        long_factor = 3 if len(calls) <= loaded_count else 1
        factors = [long_factor if cost > np.median(costs) else 1 for cost in costs]
        return [
            LatencySamples([cost * factor] * 20, [cost] * 20)
            for cost, factor in zip(costs, factors, strict=True)
        ]

    monkeypatch.setattr(TargetClient, "collect_samples", collect_samples)
    assert layer_model.measure_layer_latency_model(TargetClient(Target()), 128).rates[1] == pytest.approx(
        RATES[1], rel=0.01
    )
    assert len(calls) == expected_count


def test_wider_layer_has_higher_estimated_latency_on_onnxruntime():
    times = layer_model.measure_layer_latency_model(TargetClient(Target()), 64)
    narrow, wide = (times.estimate_ms(9 * 256, 256, width, width, depthwise=False) for width in (32, 128))
    assert 0 < narrow < wide
