"""Generates the large inputs of benchmarks/commands.py."""

import io
import itertools
import random
import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
import yaml
from PIL import Image

from slimcore import api
from slimcore.data.dataset import Sample
from slimcore.errors import SlimError
from slimcore.image_size import ImageSize, get_height_width
from slimcore.yolo import checkpoint
from tracking.storage.sweep_directory import SweepDirectory

IMAGE_SIZE = 1024
MEAN_OBJECT_COUNT = 20
"""The mean number of objects in an image."""
CLASS_COUNT = 80
FRAME_SIZE = 640
FRAME_COUNTS = {"train": 32, "val": 32}


def generate_dataset(directory: Path, image_count: int, names: dict[int, str]) -> Path:
    """Write JPEGs of about 150 kB, 10% of them in val. They repeat 16 images, with unique comments."""
    if not (directory / "data.yaml").exists():
        generator = np.random.default_rng(0)
        jpegs = [_generate_jpeg(generator) for _ in range(16)]
        for index in range(image_count):
            split = "val" if index % 10 == 0 else "train"
            image, label = (
                directory / f"images/{split}/{index}.jpg",
                directory / f"labels/{split}/{index}.txt",
            )
            for file in (image, label):
                file.parent.mkdir(parents=True, exist_ok=True)
            comment = b"\xff\xfe\x00\x0a%08d" % index
            image.write_bytes(jpegs[index % 16][:2] + comment + jpegs[index % 16][2:])
            label.write_text(_generate_labels(generator, len(names)))
        (directory / "data.yaml").write_text(
            yaml.safe_dump({"train": "images/train", "val": "images/val", "names": names})
        )
    return directory / "data.yaml"


def _generate_jpeg(generator: np.random.Generator) -> bytes:
    coarse = Image.fromarray(generator.integers(0, 256, (IMAGE_SIZE // 12, IMAGE_SIZE // 12, 3), np.uint8))
    encoded = io.BytesIO()
    coarse.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BICUBIC).save(encoded, "JPEG", quality=75)
    return encoded.getvalue()


def _generate_labels(generator: np.random.Generator, class_count: int) -> str:
    rows = []
    for x, y, half in generator.uniform(
        (0.1, 0.1, 0.005), (0.9, 0.9, 0.04), (generator.integers(2 * MEAN_OBJECT_COUNT + 1), 3)
    ):
        values = (x, y, 2 * half, 2 * half)
        rows.append(_format_label(int(generator.integers(class_count)), values))
    return "".join(rows)


def generate_many_class_inputs(directory: Path, model: Path, data: Path) -> dict[str, Path]:
    """Write a detector with `CLASS_COUNT` classes, and frames that tile the images of `data`.

    Each class is a perturbed copy of one of `model`'s, and objects keep their size in pixels. So the model
    has as many detections to suppress and match as a trained one, which a random model has not.

    Returns:
        The paths `model` and `data`.
    """
    inputs = {"model": directory / "model.pt", "data": directory / "data.yaml"}
    if inputs["data"].exists():
        return inputs
    base, dataset = api.load_model_and_dataset(model, data, imgsz=None, trust_model=False)
    if base.task != "detect":
        raise SlimError(f"{model} has task={base.task}, but the large inputs require a detection model.")
    generator, names = random.Random(0), {index: f"class {index}" for index in range(CLASS_COUNT)}
    copies = [range(index, CLASS_COUNT, len(dataset.names)) for index in dataset.names]
    for split, frame_count in FRAME_COUNTS.items():
        for index in range(frame_count):
            frame, rows = _tile_frame(dataset.splits[split], base.imgsz, copies, generator)
            for kind in ("images", "labels"):
                (directory / kind / split).mkdir(parents=True, exist_ok=True)
            frame.save(directory / f"images/{split}/{index}.jpg", quality=90)
            (directory / f"labels/{split}/{index}.txt").write_text("".join(rows))
    torch.manual_seed(0)
    head, source_ids = base.model.model[-1], torch.arange(CLASS_COUNT) % len(dataset.names)
    for branch in head.cv3:
        classifier = branch[-1]
        weight = classifier.weight.data[source_ids]
        classifier.weight.data = weight + 0.1 * weight.std() * torch.randn_like(weight)
        classifier.bias.data, classifier.out_channels = classifier.bias.data[source_ids], CLASS_COUNT
    head.no += CLASS_COUNT - head.nc
    head.nc = base.model.nc = base.model.yaml["nc"] = CLASS_COUNT
    base.model.names = names
    checkpoint.save_checkpoint(
        checkpoint.Checkpoint(base.model, base.args | {"imgsz": FRAME_SIZE}), inputs["model"]
    )
    inputs["data"].write_text(yaml.safe_dump({"train": "images/train", "val": "images/val", "names": names}))
    return inputs


def _tile_frame(
    samples: list[Sample], imgsz: ImageSize, class_copies: list[range], generator: random.Random
) -> tuple[Image.Image, list[str]]:
    """Return a grid of random images and its label rows. An object gets a random copy of its class."""
    tile_count = FRAME_SIZE // max(get_height_width(imgsz))
    tile_size = FRAME_SIZE // tile_count
    frame, rows = Image.new("RGB", (tile_count * tile_size,) * 2), []
    for column, row in itertools.product(range(tile_count), repeat=2):
        sample = generator.choice(samples)
        with Image.open(sample.image) as image:
            frame.paste(image.resize((tile_size, tile_size)), (column * tile_size, row * tile_size))
        for class_id, box in zip(sample.classes, sample.boxes, strict=True):
            values = (box + np.array([column, row, 0, 0])) / tile_count
            rows.append(_format_label(generator.choice(class_copies[int(class_id)]), values))
    return frame, rows


def _format_label(class_id: int, values: Iterable[float]) -> str:
    return f"{class_id} {' '.join(f'{value:.6f}' for value in values)}\n"


def generate_sweep(directory: Path, source_path: Path, trial_count: int) -> Path:
    """Write a sweep of `trial_count` records sampled from `source_path`, with noisy mAP and latency."""
    source, destination, generator = SweepDirectory(source_path), SweepDirectory(directory), random.Random(0)
    base, *others = source.read_trials()
    complete = [trial for trial in others if trial.measures and trial.is_searched]
    destination.write_sweep(source.read_sweep().model_copy(update={"trials": trial_count}))
    destination.write_trial(base)
    # `pick` verifies the weights of the model that it selects.
    shutil.copytree(source_path / "stages", directory / "stages")
    for number in range(1, trial_count + 1):
        record = generator.choice(complete).model_dump()
        record["measures"]["val"]["map50_95"] *= generator.uniform(0.9, 1.02)
        for timing in record["timings"].values():
            timing["median_ms"] *= generator.uniform(0.7, 1.4)
        destination.write_trial(type(base).model_validate(record | {"id": f"t{number:03}"}))
    return directory
