"""The result of timing whole frames. Importing this module imports neither torch nor NumPy."""

import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

from slimcore.latency.disturbance import MAX_SLOWDOWN
from slimcore.results import LatencyMeasurement, Result

if TYPE_CHECKING:
    from slimcore.latency.agent.frames import FrameSample

DEFAULT_CONF = 0.25
"""The confidence threshold of stock `predict`."""


class FrameStages(Result):
    """One model's time for a frame. Each field but `max_ms` is a mean over the frames."""

    total_ms: float
    preprocess_ms: float
    """Letterboxing, or a classifier's crop, and the conversion to float32."""
    inference_ms: float
    postprocess_ms: float
    """The confidence threshold and NMS, or a classifier's top class."""
    max_ms: float
    """The total of the slowest frame."""
    detection_count: float

    @property
    def overhead_ms(self) -> float:
        """The part of the total that a latency limit excludes."""
        return self.preprocess_ms + self.postprocess_ms

    @classmethod
    def from_samples(cls, samples: Sequence["FrameSample"]) -> Self:
        """Summarize one sample of each frame."""
        return cls(
            total_ms=statistics.fmean(sample.total_ms for sample in samples),
            preprocess_ms=statistics.fmean(sample.preprocess_ms for sample in samples),
            inference_ms=statistics.fmean(sample.inference_ms for sample in samples),
            postprocess_ms=statistics.fmean(sample.postprocess_ms for sample in samples),
            max_ms=max(sample.total_ms for sample in samples),
            detection_count=statistics.fmean(sample.detection_count for sample in samples),
        )


def compute_frame_speedup(
    samples: Sequence["FrameSample"], base_samples: Sequence["FrameSample"]
) -> float | None:
    """Return the ratio of the total times, or None if other load disturbed either model.

    Inference takes the same time for any frame, so a mean far above its minimum shows a disturbance.
    """
    for model_samples in (samples, base_samples):
        inference_ms = [sample.inference_ms for sample in model_samples]
        if statistics.fmean(inference_ms) > MAX_SLOWDOWN * min(inference_ms):
            return None
    return sum(sample.total_ms for sample in base_samples) / sum(sample.total_ms for sample in samples)


class FrameTime(Result):
    """The time from a decoded frame to its detections on a target, for a model and the base model."""

    model: FrameStages
    base: FrameStages
    """The base model's, at its own input shape and in the target's precision."""
    speedup: float | None
    """None if other load disturbed the target, in which case the times are upper bounds."""
    frame_count: int
    frame_shape: tuple[int, int]
    """The height and width of the largest frame."""
    conf: float
    resize_method: str
    """The library and the interpolation, which depend on whether the target has OpenCV."""

    def as_upper_bound(self) -> Self:
        """Return these times without a speedup, for a target that other load disturbed."""
        return self.model_copy(update={"speedup": None})


class FrameTimeMeasurement(LatencyMeasurement):
    """A measurement of the network alone, and the frame time that followed it."""

    frame_time: FrameTime
