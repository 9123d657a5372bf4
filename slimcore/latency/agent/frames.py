"""Times whole frames on the target: preprocessing, inference and NMS."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from slimcore.latency.agent.nms import select_detections
from slimcore.latency.agent.preprocessing import FramePreprocessor

MIN_PASS_COUNT = 3
MAX_DURATION_S = 3.0
"""No pass starts after this duration, even if there are fewer than `MIN_PASS_COUNT`."""

if TYPE_CHECKING:
    # Python 3.8 cannot subscript these classes at run time.
    Network = Callable[[Any], Iterable[Any]]


@dataclass(frozen=True)
class FrameSettings:
    """How frames are processed before and after inference."""

    task: str
    class_count: int
    conf: float
    iou: float
    max_detections: int


class FrameSample(NamedTuple):
    """The stages of one frame in milliseconds, and the number of objects that were detected in it."""

    preprocess_ms: float
    inference_ms: float
    postprocess_ms: float
    detection_count: int

    @property
    def total_ms(self) -> float:
        return self.preprocess_ms + self.inference_ms + self.postprocess_ms


class FrameBenchmark:
    """Runs networks on decoded frames, as an application does.

    Args:
        frames_path: A .npz file of uint8 frames, each of shape (height, width, channels).
        settings: The task, and the thresholds of NMS.
        thread_count: The number of threads that resize a frame.
    """

    def __init__(self, frames_path: Path, settings: FrameSettings, thread_count: int) -> None:
        with np.load(frames_path) as archive:
            self.frames = [archive[name] for name in archive.files]
        self.preprocessor = FramePreprocessor(settings.task, thread_count)
        self._settings = settings

    def measure_networks(
        self,
        networks: Sequence[Network],
        input_shapes: Sequence[Sequence[int]],
        output_shapes: Sequence[Sequence[int]],
        min_duration_s: float,
    ) -> list[list[FrameSample]]:
        """Return each network's fastest sample of each frame. The networks alternate in passes over them.

        Args:
            networks: One callable per model, as in `RuntimeBackend.networks`.
            input_shapes: The input shape of each model.
            output_shapes: The shape of each model's first output.
            min_duration_s: Passes are repeated for at least this long.
        """
        passes: list[list[list[FrameSample]]] = [[] for _ in networks]
        start_time, elapsed_s, pass_count = time.perf_counter(), 0.0, 0
        while elapsed_s < min_duration_s or (pass_count < MIN_PASS_COUNT and elapsed_s < MAX_DURATION_S):
            for index, network in enumerate(networks):
                passes[index].append(self._run_pass(network, input_shapes[index], output_shapes[index]))
            elapsed_s, pass_count = time.perf_counter() - start_time, pass_count + 1
        return [
            [min(samples, key=lambda sample: sample.total_ms) for samples in zip(*network_passes)]
            for network_passes in passes
        ]

    def _run_pass(
        self, network: Network, input_shape: Sequence[int], output_shape: Sequence[int]
    ) -> list[FrameSample]:
        samples = []
        # The first sample is discarded: it warms up the caches, from which the previous model evicted this.
        for frame in [self.frames[-1], *self.frames]:
            start_time = time.perf_counter()
            image = self.preprocessor.create_input(frame, input_shape)
            inference_start_time = time.perf_counter()
            output = np.asarray(next(iter(network(image))), np.float32).reshape(output_shape)
            inference_end_time = time.perf_counter()
            detection_count = len(self._select_predictions(output[0]))
            end_time = time.perf_counter()
            samples.append(
                FrameSample(
                    preprocess_ms=1000 * (inference_start_time - start_time),
                    inference_ms=1000 * (inference_end_time - inference_start_time),
                    postprocess_ms=1000 * (end_time - inference_end_time),
                    detection_count=detection_count,
                )
            )
        return samples[1:]

    def _select_predictions(self, output: Any) -> Any:
        """Return the detections' rows of `output`, or a classifier's top class."""
        settings = self._settings
        if settings.task == "classify":
            return [output.argmax()]
        anchors = select_detections(
            output,
            settings.class_count,
            settings.conf,
            settings.iou,
            settings.max_detections,
            is_rotated=settings.task == "obb",
        )
        return output[:, anchors].T
