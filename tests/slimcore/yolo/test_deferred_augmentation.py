import dataclasses
import random

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from slimcore import api
from slimcore.training.augmentation.image_pool import ImageDecoder
from slimcore.training.augmentation.rendering import pack_images, render_images
from slimcore.yolo.deferred_augmentation import DeferredAugmentation, find_unsupported_setting
from slimcore.yolo.images import build_dataset

STRONG_AUGMENTATION = {
    "degrees": 30.0,
    "shear": 10.0,
    "perspective": 0.001,
    "flipud": 0.5,
    "hsv_h": 0.5,
    "bgr": 1.0,
}


def draw_partners():
    """Draw as stock Mosaic and MixUp do, so that both pipelines consume the same random numbers."""
    while True:
        yield random.randint(0, 95)


@pytest.mark.parametrize(
    ("name", "task", "settings"),
    [
        ("yolov8n", "detect", {}),
        ("yolov8n", "detect", {"mosaic": 0.0}),
        ("yolov8n", "detect", STRONG_AUGMENTATION | {"mosaic": 0.5, "mixup": 0.5}),
        ("yolov8n", "detect", {"imgsz": (64, 128), "mosaic": 0.5, "mixup": 0.5, "flipud": 0.5}),
        ("yolov8n-seg", "segment", STRONG_AUGMENTATION | {"imgsz": (96, 64)}),
        ("yolov8n-obb", "obb", STRONG_AUGMENTATION),
        ("yolov8n-seg", "segment", STRONG_AUGMENTATION),
        ("yolov8n-pose", "pose", STRONG_AUGMENTATION),
    ],
)
def test_rendered_batches_match_stock_augmentation(get_dataset_path, name, task, settings):
    initial, dataset = api.load_model_and_dataset(
        f"{name}.yaml", get_dataset_path(task), imgsz=96, trust_model=False
    )
    args, indices = initial.args | settings, list(range(12))
    stock = build_dataset(dataset, dataset.splits["train"], args, augment=True)
    deferred = DeferredAugmentation(dataset, args)

    random.seed(0), np.random.seed(0)
    expected = stock.collate_fn([stock[index] for index in indices])
    random.seed(0), np.random.seed(0)
    images, labels = deferred.augment_batch(indices, draw_partners())
    assert {"batch_idx", "cls", "bboxes"} <= labels.keys()
    assert_close(
        labels, {key: expected[key] for key in expected if key != "img" and torch.is_tensor(expected[key])}
    )

    pool = ImageDecoder(dataset, args).decode_images(range(96))
    arguments = pack_images(images, range(96), layer_count=2 if args["mixup"] else 1)
    rendered = render_images(pool, **{key: torch.from_numpy(array) for key, array in arguments.items()})
    errors = (rendered * 255 - expected["img"]).abs()
    # OpenCV rounds after each operation, and blends across the seams of a mosaic.
    assert errors.mean() < 1.5
    assert (errors > 8).float().mean() < 0.02


def test_grayscale_images_are_rendered_without_color_jitter(get_dataset_path):
    initial, dataset = api.load_model_and_dataset(
        "yolov8n.yaml", get_dataset_path("detect"), imgsz=64, trust_model=False
    )
    dataset = dataclasses.replace(dataset, channels=1)
    args = initial.args | dict.fromkeys(["mosaic", "scale", "translate", "fliplr"], 0.0)
    pool = ImageDecoder(dataset, args).decode_images([5])
    images, _ = DeferredAugmentation(dataset, args).augment_batch([5], [])
    arguments = {key: torch.from_numpy(array) for key, array in pack_images(images, {5: 0}, 1).items()}
    assert_close(render_images(pool, **arguments), pool.permute(0, 3, 1, 2) / 255)


@pytest.mark.parametrize(
    ("task", "settings", "expected"),
    [
        ("detect", {"copy_paste": 0.5}, None),
        ("segment", {"copy_paste": 0.5}, "the checkpoint's `copy_paste` setting"),
        ("detect", {"cutmix": 0.1}, "the checkpoint's `cutmix` setting"),
        ("classify", {}, "the classify task"),
    ],
)
def test_unsupported_settings_are_named(get_dataset_path, task, settings, expected):
    from slimcore.data.dataset import DatasetRequirements
    from slimcore.data.reader import read_dataset

    assert (
        find_unsupported_setting(
            read_dataset(get_dataset_path(task), DatasetRequirements(task=task)), settings
        )
        == expected
    )
