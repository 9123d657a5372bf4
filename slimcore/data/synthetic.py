"""Generator of seeded datasets of colored shapes on noise, which a small model learns in a few epochs."""

import colorsys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import yaml
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from slimcore.results import Task

Points = NDArray[np.float64]

_CIRCLE_ANGLES = np.linspace(0, 2 * np.pi, 16, endpoint=False)
# Each outline spans -1 to 1 and is horizontally symmetric, so a flip preserves its class.
_OUTLINES: dict[str, Points] = {
    "block": np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)], dtype=float),
    "disc": np.stack([np.cos(_CIRCLE_ANGLES), np.sin(_CIRCLE_ANGLES)], axis=1),
    "wedge": np.array([(-0.4, -1), (0.4, -1), (1, 1), (-1, 1)]),
}
_KEYPOINTS = np.array([(0, -0.6), (-0.55, 0.45), (0.55, 0.45)])
"""Top, left and right."""
_FLIP_IDX = [0, 2, 1]
_MAX_OBJECTS = 4


def generate(
    folder: Path,
    *,
    task: Task = "detect",
    train: int,
    val: int,
    test: int = 0,
    imgsz: int = 64,
    sizes: Sequence[tuple[float, float]] = ((0.25, 0.45), (0.25, 0.45)),
    shares: Sequence[float] | None = None,
    seed: int = 0,
) -> Path:
    """Write a synthetic dataset.

    Classes differ in hue and outline. Ultralytics' default augmentation shifts the hue by at most 1.5%, so up
    to about 20 classes remain separable.

    Args:
        folder: The output directory.
        task: Determines the label format and the directory layout.
        train: The number of train images.
        val: The number of val images.
        test: The number of test images.
        imgsz: The width and height of each image, in pixels.
        sizes: Per class, the range of an object's longer side as a fraction of `imgsz`.
        shares: The relative frequency of each class. The first images of a split contain one class each, so
            that a rare class can be scored.
        seed: The random seed.

    Returns:
        The path of `data.yaml`, or `folder` for classify.

    Raises:
        ValueError: `shares` and `sizes` differ in length, or a range is not within (0, 1].
    """
    weights = np.ones(len(sizes)) if shares is None else np.array(shares, dtype=float)
    if len(weights) != len(sizes) or not all(0 < low <= high <= 1 for low, high in sizes):
        raise ValueError(
            f"Expected one share and one size range within (0, 1] per class, got {shares=} and {sizes=}."
        )
    outlines = list(_OUTLINES)
    # The id is the prefix because a classifier's class order is that of the sorted directory names.
    digit_count = len(str(len(sizes) - 1))
    names = [f"{cls:0{digit_count}}-{outlines[cls % len(outlines)]}" for cls in range(len(sizes))]
    counts = {"train": train, "val": val, "test": test}
    for split_index, (split, count) in enumerate(counts.items()):
        for index in range(count):
            rng = np.random.default_rng([seed, split_index, index])
            object_count = 1 if task == "classify" else rng.integers(1, _MAX_OBJECTS + 1)
            classes = rng.choice(len(sizes), object_count, p=weights / weights.sum()).tolist()
            if index < len(sizes) and weights[index]:
                classes[0] = index
            image, rows = _draw_scene(rng, task, imgsz, classes, sizes)
            if task == "classify":
                image_path = folder / split / names[classes[0]] / f"{index:05}.jpg"
            else:
                image_path = folder / "images" / split / f"{index:05}.jpg"
                label_path = folder / "labels" / split / f"{index:05}.txt"
                _ensure_parent_directory(label_path).write_text("".join(rows))
            image.save(_ensure_parent_directory(image_path), quality=92)
    if task == "classify":
        return folder
    config: dict[str, object] = {split: f"images/{split}" for split, count in counts.items() if count}
    if task == "pose":
        config |= {"kpt_shape": [len(_KEYPOINTS), 3], "flip_idx": _FLIP_IDX}
    config["names"] = dict(enumerate(names))
    (folder / "data.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    return folder / "data.yaml"


def _draw_scene(
    rng: np.random.Generator, task: Task, imgsz: int, classes: list[int], sizes: Sequence[tuple[float, float]]
) -> tuple[Image.Image, list[str]]:
    """Return one image and its label rows. An object without a non-overlapping position is skipped."""
    noise = rng.integers(0, 40, (imgsz, imgsz, 3), dtype=np.uint8)
    image = Image.fromarray(noise + np.uint8(rng.integers(20, 70)))
    draw = ImageDraw.Draw(image)
    rows = []
    occupied: list[tuple[Points, Points]] = []
    for cls in classes:
        axes = _sample_axes(rng, task, rng.uniform(*sizes[cls]))
        half_extent = np.abs(axes).sum(axis=0)
        center = _find_free_center(rng, half_extent, occupied)
        if center is None:
            continue
        occupied.append((center, half_extent))
        outline = list(_OUTLINES.values())[cls % len(_OUTLINES)] @ axes + center
        color = colorsys.hsv_to_rgb(cls / len(sizes), rng.uniform(0.8, 1), rng.uniform(0.8, 1))
        # Pillow's coordinates refer to pixel centers.
        draw.polygon(
            np.rint(outline * imgsz - 0.5).ravel().tolist(), tuple(int(255 * channel) for channel in color)
        )
        values = [*center, *2 * half_extent]
        if task == "segment":
            values = list(outline.ravel())
        elif task == "obb":
            values = list((_OUTLINES["block"] @ axes + center).ravel())
        elif task == "pose":
            for x, y in _KEYPOINTS @ axes + center:
                draw.circle(
                    (x * imgsz - 0.5, y * imgsz - 0.5), max(1, half_extent.min() * imgsz / 8), "white"
                )
                values += [x, y, 2]
        rows.append(f"{cls} {' '.join(f'{value:.6f}' for value in values)}\n")
    return image, rows


def _sample_axes(rng: np.random.Generator, task: Task, size: float) -> Points:
    """Return an object's two half-axes as rows. Oriented objects are elongated, to make the angle visible."""
    if task != "obb":
        return np.diag(rng.permutation([1, rng.uniform(0.7, 1)])) * size / 2
    angle = rng.uniform(0, np.pi)
    rotation = np.array([(np.cos(angle), np.sin(angle)), (-np.sin(angle), np.cos(angle))])
    axes = np.diag([1, rng.uniform(0.4, 0.6)]) @ rotation * size / 2
    return axes / max(1, 2.001 * np.abs(axes).sum(axis=0).max())


def _find_free_center(
    rng: np.random.Generator, half_extent: Points, occupied: list[tuple[Points, Points]]
) -> Points | None:
    for _ in range(20):
        center = rng.uniform(half_extent, 1 - half_extent)
        if all(
            (np.abs(center - other) > half_extent + other_half_extent).any()
            for other, other_half_extent in occupied
        ):
            return center
    return None


def _ensure_parent_directory(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
