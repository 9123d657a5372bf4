import numpy as np
import pytest
from PIL import Image

from slimcore.data.summary import summarize_dataset

TASKS = ["detect", "obb", "segment", "pose", "classify"]


@pytest.mark.parametrize("task", TASKS)
def test_seed_determines_dataset(create_dataset, read_task_dataset, task):
    runs = [("first", 0), ("same", 0), ("other", 1)]
    first, same, other = (
        read_task_dataset(create_dataset(task, name, seed=seed), task) for name, seed in runs
    )
    assert first.digest == same.digest != other.digest
    assert first.warnings == ()


@pytest.mark.parametrize("task", TASKS[:4])
def test_labels_match_shape_colors(create_dataset, read_task_dataset, task):
    dataset = read_task_dataset(create_dataset(task, imgsz=96, sizes=[(0.3, 0.4)] * 3), task)
    for sample in dataset.splits["train"]:
        pixels = np.asarray(Image.open(sample.image))
        for cls, (x, y, _, _) in zip(sample.classes, sample.boxes, strict=True):
            pixel = pixels[int(y * 96), int(x * 96)]
            assert pixel.argmax() == cls
            assert np.ptp(pixel) > 100


def test_sizes_and_shares_apply_and_rare_class_is_in_every_split(create_dataset, read_task_dataset):
    dataset = read_task_dataset(
        create_dataset(train=40, val=3, sizes=[(0.05, 0.1), (0.6, 0.7)], shares=[0.98, 0.02])
    )
    for sample in dataset.splits["train"]:
        for cls, size in zip(sample.classes, sample.boxes[:, 2:].max(axis=1), strict=True):
            assert 0.6 <= size <= 0.7 if cls else 0.05 <= size <= 0.1
    for summary in summarize_dataset(dataset).values():
        small, large = summary.classes.values()
        assert 1 <= large <= small


def test_flip_idx_swaps_left_and_right_keypoints(create_dataset, read_task_dataset):
    dataset = read_task_dataset(create_dataset("pose"), "pose")
    sample = dataset.splits["train"][0]
    mirrored = 2 * sample.boxes[:, :1] - sample.keypoints[:, dataset.flip_idx, 0]
    np.testing.assert_allclose(mirrored, sample.keypoints[..., 0], atol=1e-5)


def test_shares_length_must_match_class_count(create_dataset):
    with pytest.raises(ValueError, match="one share"):
        create_dataset(shares=[1])
