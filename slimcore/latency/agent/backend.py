"""The agent's request, and the base class of runtime backends with the interleaved benchmark loop."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from slimcore.latency.agent.samples import LatencySamples

if TYPE_CHECKING:
    from slimcore.latency.agent.frames import FrameBenchmark, FrameSample

TIMED_ACTIONS = ("time", "frames", "sustain", "compare")
GRAPH_REVISION = "graph=2"
"""Part of `RuntimeBackend.version` where latency depends on the revision of the fp16 and INT8 conversions."""
MIN_RUN_COUNT = 20
LONG_BENCHMARK_DURATION_S = 5.0
"""After this duration a quarter of `MIN_RUN_COUNT` suffices, since a benchmark blocks training."""
LONG_RUN_MS = 50
"""A model with a longer run time does not benefit from a cache warm-up run."""
STABILITY_TOLERANCE = 1.025
"""A measurement is stable if its fastest window's median is within this factor of its fastest run."""


@dataclass(frozen=True)
class AgentRequest:
    """One action for the agent, with the target's settings."""

    action: str
    """`load`; `time` or `frames`, with all models; `sustain`, `build` or `infer`, with the first model.

    `compare` has one model in `precision` and then in fp32, and constructs a backend for each.
    """
    backend_class: str
    """The name of the class in the backend's module."""
    models: list[str]
    """The models' file names, the baseline first."""
    shapes: list[list[int]]
    """The input shape of each model."""
    first_output_shapes: list[list[int]]
    """The shape of each model's first output."""
    provider: str | None
    options: Mapping[str, object]
    precision: str
    threads: int
    device: str
    """The device whose lock the agent acquires: `cpu` or `gpu`."""
    is_single_threaded: bool
    """Whether one CPU thread does all the work, so that a run's CPU time shows if it was preempted."""
    round_duration_s: float
    max_rounds: int
    """The measurement is extended by `round_duration_s` until it is stable, up to this many rounds."""
    half_weights: bool
    """Whether `build` stores weights as float16, if that is independent of the compute precision."""
    sustained_s: float
    """The duration of `sustain`."""
    frame_settings: Mapping[str, Any]
    """For `frames`, the fields of `FrameSettings`."""


class RuntimeBackend:
    """The base class of backends. A subclass is constructed from a request and its models' paths."""

    request: AgentRequest
    version: str
    """The runtime's name and version. Measurements are compared only if it is equal."""
    accelerator = ""
    """The name of the GPU or NPU, if one is used."""
    compute_precision: str | None = None
    """The precision that the runtime computes in, if that is not the request's."""
    stock_precision: str | None = None
    """The precision in which stock Ultralytics runs any float file here, if it ignores the file's."""
    networks: list[Callable[[Any], Iterable[Any]]]
    """One callable per model. It takes a float32 batch of one image, and returns the model's outputs."""

    def measure_latency(self) -> list[LatencySamples]:
        """Run the models interleaved, and return the run times of each."""
        images = [_create_random_image(shape) for shape in self.request.shapes]
        start_time = time.perf_counter()
        for network, image in zip(self.networks, images):
            network(image)
        model_samples = [LatencySamples() for _ in self.networks]
        for round_number in range(1, self.request.max_rounds + 1):
            while not _has_enough_runs(
                len(model_samples[0].wall_ms),
                time.perf_counter() - start_time,
                round_number * self.request.round_duration_s,
            ):
                self._run_interleaved(images, model_samples)
            if all(_is_stable(samples) for samples in model_samples):
                break
        return model_samples

    def _run_interleaved(self, images: list[Any], model_samples: list[LatencySamples]) -> None:
        for network, image, samples in zip(self.networks, images, model_samples):
            if not samples.wall_ms or samples.wall_ms[-1] < LONG_RUN_MS:
                # Warm up the CPU caches, from which the previous model evicted this one.
                network(image)
            cpu_start, start = time.process_time(), time.perf_counter()
            network(image)
            samples.wall_ms.append(1000 * (time.perf_counter() - start))
            if self.request.is_single_threaded:
                samples.cpu_ms.append(1000 * (time.process_time() - cpu_start))

    def measure_sustained_latency(self) -> LatencySamples:
        """Run the first model without a pause for `request.sustained_s`, and return the run times."""
        image, samples = _create_random_image(self.request.shapes[0]), LatencySamples()
        end_time = time.perf_counter() + self.request.sustained_s
        while not samples.wall_ms or time.perf_counter() < end_time:
            start_time = time.perf_counter()
            self.networks[0](image)
            samples.wall_ms.append(1000 * (time.perf_counter() - start_time))
        return samples

    def measure_frame_times(self, benchmark: FrameBenchmark) -> list[list[FrameSample]]:
        """Return one sample of each of the benchmark's frames, for each model."""
        request = self.request
        return benchmark.measure_networks(
            self.networks, request.shapes, request.first_output_shapes, request.round_duration_s / 2
        )

    def build_model(self, output_stem: Path) -> None:
        """Write the first model in the runtime's native format, as `output_stem` plus a suffix per file."""

    def run_inference(self, images_path: Path, output_stem: Path) -> None:
        """Run the first model on the uint8 images in `images_path`, and write one .npy file per output."""
        import numpy as np

        image_outputs = []
        for image in np.load(images_path):
            outputs = self.networks[0](image[None] / np.float32(255))
            image_outputs.append([np.array(output, np.float32).ravel() for output in outputs])
        for index, outputs in enumerate(zip(*image_outputs)):
            np.save(f"{output_stem}.{index}.npy", np.stack(outputs))


def _create_random_image(shape: list[int]) -> Any:
    import numpy as np

    return np.random.default_rng(0).random(shape, dtype=np.float32)


def _is_stable(samples: LatencySamples) -> bool:
    if samples.compute_preemption() > STABILITY_TOLERANCE:
        return False
    return samples.compute_median() <= STABILITY_TOLERANCE * min(samples.wall_ms)


def _has_enough_runs(run_count: int, elapsed_s: float, min_duration_s: float) -> bool:
    min_run_count = MIN_RUN_COUNT if elapsed_s < LONG_BENCHMARK_DURATION_S else MIN_RUN_COUNT // 4
    return elapsed_s >= min_duration_s and run_count >= min_run_count
