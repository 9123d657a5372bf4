"""Applying the remedy in an error message makes the dataset readable."""

import errno
import hashlib
import os
import re

import pytest

from slimcore.data.digest import compute_dataset_digest

BOX = "0 .5 .5 .4 .4"
PRETRAINED = {"names": {0: "plate"}}


@pytest.fixture
def write_dataset(create_dataset):
    def write_dataset(row, keys=""):
        root = create_dataset()
        for label_file in root.glob("labels/*/*.txt"):
            label_file.write_text(row)
        (root / "data.yaml").write_text(f"train: images/train\nval: images/val\nnames: [plate]\n{keys}")
        return root

    return write_dataset


@pytest.mark.parametrize(
    ("task", "keypoints", "expected_shape"),
    [
        ("pose", " .45 .55 2" * 4, "[4, 3]"),
        ("pose", " .45 .55" * 6, "[6, 2]"),
        ("pose", " .45 .55" * 17, "[17, 2]"),
        ("pose", " .45 .55 1" * 21, "[21, 3]"),
        ("detect", " .45 .55 2" * 4, "[4, 3]"),
    ],
)
def test_suggested_kpt_shape_parses_rows(
    write_dataset, read_task_dataset, get_error_message, task, keypoints, expected_shape
):
    message = get_error_message(write_dataset(BOX + keypoints, "kpt_shape: [17, 3]"), task)
    suggestion = re.search(r"Set `(.*?)`", message)[1]
    assert suggestion == f"kpt_shape: {expected_shape}"
    assert len(read_task_dataset(write_dataset(BOX + keypoints, suggestion), task).splits["train"]) == 4


@pytest.mark.parametrize("pattern", ["labels/train/00001.txt", "labels/val/*"])
def test_rows_inconsistent_with_train_are_reported(write_dataset, get_error_message, pattern):
    root = write_dataset(BOX + " .45 .55 2" * 2, "kpt_shape: [2, 3]")
    for label_file in root.glob(pattern):
        label_file.write_text(BOX + " .45 .55 2" * 4)
    assert "Remove the extra columns" in get_error_message(root, "pose")


@pytest.mark.parametrize(
    ("row", "keys", "requirements", "expected", "unexpected"),
    [
        (BOX, "kpt_shape: [4, 3]", {"task": "pose"}, "Use a detect model", "Set `"),
        (BOX + " .4 .5 2", "", {"task": "pose", "kpt_shape": (4, 3), **PRETRAINED}, "[1, 3]", "Set `"),
        (BOX, "kpt_shape: [17, 3]", {"task": "pose", "kpt_shape": (4, 3)}, "`kpt_shape: [4, 3]`", "zeros"),
        ("1 .5 .5 .4 .4", "", PRETRAINED, "the model has no such class", "add this one"),
        (BOX + " .9", "", {"task": "segment"}, "Export polygons", "Remove"),
        (BOX, "channels: 6", {}, "set `channels: 3`", "Replace"),
        (BOX, "channels: 6", {"channels": 6}, "the model's own dataset", "set `channels"),
    ],
)
def test_remedy_depends_on_model_requirements(
    write_dataset, get_error_message, row, keys, requirements, expected, unexpected
):
    message = get_error_message(write_dataset(row, keys), **requirements)
    assert expected in message
    assert unexpected not in message


def test_io_error_is_not_reported_as_a_damaged_image(create_dataset, get_error_message, monkeypatch):
    def raise_io_error(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(hashlib, "file_digest", raise_io_error)
    assert "cannot be read: Input/output error." in get_error_message(create_dataset())


def test_origin_keypoint_is_unlabelled_without_changing_the_digest(write_dataset, read_task_dataset):
    dataset = read_task_dataset(write_dataset(BOX + " 0 0 0 .5", "kpt_shape: [2, 2]"), "pose")
    samples = [sample for split in dataset.splits.values() for sample in split]
    assert samples[0].keypoints.tolist() == [[[0, 0, 0], [0, 0.5, 1]]]
    for sample in samples:
        sample.keypoints[..., 2] = 1
    assert dataset.digest == compute_dataset_digest(dataset)
