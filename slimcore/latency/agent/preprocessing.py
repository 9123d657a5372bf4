"""Converts a decoded frame to a network's input, as stock `predict` does for an export."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

PADDING_VALUE = 114


class FramePreprocessor:
    """Letterboxes frames, or crops them for a classifier.

    Args:
        task: The model's task.
        thread_count: If given, it is set as OpenCV's thread count for the whole process.

    Attributes:
        resize_method: The library and the interpolation. OpenCV is optional on a target, and a bilinear
            resize in NumPy would be many times slower than what an application runs.
    """

    def __init__(self, task: str, thread_count: int | None = None) -> None:
        self._task = task
        self._resize: Callable[[Any, tuple[int, int]], Any]
        try:
            import cv2
        except ImportError:
            self._resize, self.resize_method = resize_nearest, "NumPy, nearest neighbor"
        else:
            if thread_count is not None:
                cv2.setNumThreads(thread_count)
            self._resize, self.resize_method = cv2.resize, "OpenCV, bilinear"

    def create_input(self, frame: Any, input_shape: Sequence[int]) -> Any:
        """Return a float32 RGB batch of `input_shape`, from a uint8 BGR `frame` with channels last."""
        _, channel_count, height, width = input_shape
        if self._task == "classify":
            # A square input is a center crop, and a rectangular one is the whole frame, stretched.
            frame = _crop_center_square(frame) if height == width else frame
            resized_height, resized_width = height, width
        else:
            scale = min(height / frame.shape[0], width / frame.shape[1])
            resized_height, resized_width = (max(1, round(side * scale)) for side in frame.shape[:2])
        if frame.shape[:2] != (resized_height, resized_width):
            frame = self._resize(frame, (resized_width, resized_height))
        planes = frame.reshape(resized_height, resized_width, channel_count).transpose(2, 0, 1)
        if channel_count == 3:
            planes = planes[::-1]
        top, left = (height - resized_height) // 2, (width - resized_width) // 2
        pixels = np.full(input_shape, PADDING_VALUE, np.uint8)
        pixels[0, :, top : top + resized_height, left : left + resized_width] = planes
        return np.multiply(pixels, np.float32(1 / 255), dtype=np.float32)


def resize_nearest(frame: Any, size: tuple[int, int]) -> Any:
    """Resize `frame` to `size`, which is width and height, by sampling the nearest pixels."""
    width, height = size
    rows = (2 * np.arange(height) + 1) * frame.shape[0] // (2 * height)
    columns = (2 * np.arange(width) + 1) * frame.shape[1] // (2 * width)
    return frame.take(rows, axis=0).take(columns, axis=1)


def _crop_center_square(frame: Any) -> Any:
    side = min(frame.shape[:2])
    top, left = (frame.shape[0] - side) // 2, (frame.shape[1] - side) // 2
    return frame[top : top + side, left : left + side]
