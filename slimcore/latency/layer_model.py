"""Fits a per-layer latency model to measurements of small probe models on a target.

It takes seconds, and is independent of the model to prune.
"""

import tempfile
from pathlib import Path

import numpy as np
from scipy.optimize import nnls

from slimcore.image_size import ImageSize, compute_mean_side
from slimcore.latency.agent.samples import LatencySamples
from slimcore.latency.client import TargetClient
from slimcore.latency.disturbance import retry_until_undisturbed
from slimcore.latency.probe_models import ProbeModel
from slimcore.results import LayerLatencyModel

PROBE_COUNT = 48
CHANNEL_BLOCK_SIZES = (1, 4, 8, 16, 32)
"""A runtime processes channels in blocks of one of these sizes, and pads a layer to a multiple of it."""
_PROBE_WIDTHS = (8, 16, 16, 20, 24, 26, 32, 32, 40, 48, 64, 96)
_MAX_PROBE_INPUT_SIZE = 64


def measure_layer_latency_model(client: TargetClient, imgsz: ImageSize) -> LayerLatencyModel:
    """Measure probes for the input size `imgsz`, and return the fit of the best channel block size."""
    probes = _sample_probes(imgsz)
    with tempfile.TemporaryDirectory() as directory:
        paths = [probe.write_onnx(Path(directory, f"{index}.onnx")) for index, probe in enumerate(probes)]
        models = list(map(client.convert_model, paths))
    probe_samples = retry_until_undisturbed(lambda: client.collect_samples(models), _compute_slowdown)
    times_ms = np.array([_estimate_cost_ms(samples) for samples in probe_samples])
    return min(
        (_fit_latency_model(probes, times_ms, block_size) for block_size in CHANNEL_BLOCK_SIZES),
        key=lambda latency_model: latency_model.error,
    )


def _estimate_cost_ms(samples: LatencySamples) -> float:
    """Return the median run time, or the mean CPU time of a probe that is preempted in nearly every run.

    Only long probes are, so their wall times would overstate the cost of wide layers.
    """
    if samples.compute_preemption() > 1:
        return float(np.mean(samples.cpu_ms))
    return float(np.median(samples.select_runs()))


def _compute_slowdown(probe_samples: list[LatencySamples]) -> float:
    """Return the 90th percentile of the probes' slowdowns. The fit tolerates a few disturbed probes."""
    slowdowns = [
        max(samples.compute_preemption(), np.median(samples.select_runs()) / samples.compute_median())
        for samples in probe_samples
    ]
    return float(np.quantile(slowdowns, 0.9))


def _sample_probes(imgsz: ImageSize) -> list[ProbeModel]:
    generator = np.random.default_rng(0)
    input_sizes = [
        min(compute_mean_side(imgsz) // stride, _MAX_PROBE_INPUT_SIZE) for stride in (4, 8, 16, 32)
    ]
    probes = []
    for index in range(PROBE_COUNT):
        input_width, output_width = map(int, generator.choice(_PROBE_WIDTHS, 2))
        is_depthwise = index % 6 == 5
        probes.append(
            ProbeModel(
                input_size=int(generator.choice(input_sizes)),
                kernel=3 if index % 2 else 1,
                widths=(input_width, input_width if is_depthwise else output_width),
                depthwise=is_depthwise,
                silu=bool(generator.integers(2)),
            )
        )
    return probes


def _fit_latency_model(probes: list[ProbeModel], times_ms: np.ndarray, block_size: int) -> LayerLatencyModel:
    """Minimize the squared relative error, so that small and large layers have equal weight."""
    relative_features = np.array([probe.compute_features(block_size) for probe in probes]) / times_ms[:, None]
    scale = relative_features.max(axis=0)
    rates, residual = nnls(relative_features / scale, np.ones(len(probes)))
    return LayerLatencyModel(
        block=block_size, rates=tuple((rates / scale)[:-2]), error=residual / len(probes) ** 0.5
    )
