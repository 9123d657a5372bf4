"""Clipping of boxes and polygons to the image, in normalized coordinates (0 to 1)."""

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float32]

COORDINATE_TOLERANCE = 0.01
"""Ultralytics' tolerance. Labels within it are not clipped, so that mAP equals Ultralytics' own."""


def is_outside_image(points: FloatArray) -> NDArray[np.bool_]:
    """Return whether any coordinate along the last axis is outside 0 to 1 by more than the tolerance."""
    return np.asarray(((points < -COORDINATE_TOLERANCE) | (points > 1 + COORDINATE_TOLERANCE)).any(axis=-1))


def convert_to_corners(boxes: FloatArray) -> FloatArray:
    """Convert boxes from (center x, center y, width, height) to (left, top, right, bottom)."""
    half_size = boxes[..., 2:] / 2
    return np.concatenate([boxes[..., :2] - half_size, boxes[..., :2] + half_size], axis=-1)


def convert_corners_to_box(low: FloatArray, high: FloatArray) -> FloatArray:
    """Convert the top-left and bottom-right corners to (center x, center y, width, height)."""
    return np.concatenate([(low + high) / 2, high - low], axis=-1)


def clip_box(box: FloatArray) -> FloatArray | None:
    """Clip a center-and-size box to the image. Return None if the intersection is empty."""
    low, high = convert_to_corners(box).clip(0, 1).reshape(2, 2)
    return convert_corners_to_box(low, high) if (high > low).all() else None


def clip_polygon(points: FloatArray) -> FloatArray | None:
    """Clip a polygon to the image with the Sutherland-Hodgman algorithm.

    Clamping each vertex instead would rotate the edges, and so change an oriented box's angle.

    Returns:
        The clipped vertices, or None if the intersection is empty.
    """
    for axis, border, direction in ((0, 0, 1), (0, 1, -1), (1, 0, 1), (1, 1, -1)):
        distances = (points[:, axis] - border) * direction
        vertices = []
        for index, distance in enumerate(distances):
            previous = distances[index - 1]
            if min(previous, distance) < 0 < max(previous, distance):
                fraction = previous / (previous - distance)
                vertices.append(points[index - 1] + (points[index] - points[index - 1]) * fraction)
            if distance >= 0:
                vertices.append(points[index])
        if len(vertices) < 3:
            return None
        points = np.array(vertices, dtype=np.float32)
    points = points.clip(0, 1)
    return points if np.ptp(points, axis=0).all() else None
