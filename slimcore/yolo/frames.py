"""The frames on which frame time is measured, and the settings with which stock `predict` processes them."""

import math

import cv2
from ultralytics.utils import PREDICT_IOU, PREDICT_MAX_DET

from slimcore.data.dataset import Dataset
from slimcore.data.image_cache import Pixels
from slimcore.latency.agent.frames import FrameSettings
from slimcore.yolo.checkpoint import Checkpoint
from slimcore.yolo.images import decode_image

MAX_FRAME_COUNT = 12
MAX_FRAME_BYTES = 48 << 20
"""The size limit for all decoded frames together, as they are sent to the target. The first is exempt."""


def read_val_frames(dataset: Dataset) -> list[Pixels]:
    """Decode val images at their full size. They are in hash order, which is independent of their paths."""
    flags = cv2.IMREAD_GRAYSCALE if dataset.channels == 1 else cv2.IMREAD_COLOR
    frames: list[Pixels] = []
    byte_count = 0
    for sample in sorted(dataset.splits["val"], key=lambda sample: sample.sha256)[:MAX_FRAME_COUNT]:
        byte_count += math.prod(sample.shape) * dataset.channels
        if frames and byte_count > MAX_FRAME_BYTES:
            break
        pixels = decode_image(sample, flags)
        frames.append(pixels.reshape(*pixels.shape[:2], -1))
    return frames


def get_frame_settings(checkpoint: Checkpoint, conf: float) -> FrameSettings:
    """Return the settings of `predict(conf=conf)` for an export of `checkpoint`."""
    return FrameSettings(
        task=checkpoint.task,
        class_count=len(checkpoint.model.names),
        conf=conf,
        iou=PREDICT_IOU,
        max_detections=PREDICT_MAX_DET,
    )
