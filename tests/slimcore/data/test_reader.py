import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

from slimcore.data.summary import SplitSummary, summarize_dataset


@pytest.mark.parametrize(
    ("labels", "task", "settings"),
    [
        *[(task, task, {}) for task in ("detect", "obb", "segment", "pose")],
        *[(labels, "detect", {}) for labels in ("obb", "segment", "pose")],
        ("detect", "detect", {"single_cls": True}),
        ("segment", "segment", {"classes": (1,)}),
        ("pose", "pose", {"classes": (1,), "single_cls": True}),
    ],
)
def test_samples_match_ultralytics(create_dataset, read_task_dataset, labels, task, settings):
    from ultralytics.data.dataset import YOLODataset

    root = create_dataset(labels, train=8)
    (root / "labels/train/00002.txt").unlink()
    for subdirectory, suffix in (("images", "jpg"), ("labels", "txt")):
        (root / subdirectory / "train/00003").mkdir()
        (root / subdirectory / f"train/00004.{suffix}").rename(
            root / subdirectory / f"train/00003/B.{suffix}"
        )
    samples = read_task_dataset(root, task, **settings).splits["train"]
    data = yaml.safe_load((root / "data.yaml").read_text())
    expected = YOLODataset(str(root / "images/train"), data=data, task=task, augment=False, **settings).labels
    for sample, label in zip(samples, expected, strict=True):
        assert (str(sample.image), sample.shape) == (label["im_file"], label["shape"])
        np.testing.assert_array_equal(sample.classes, label["cls"][:, 0], strict=True)
        np.testing.assert_array_equal(sample.boxes, label["bboxes"], strict=True)
        np.testing.assert_equal(sample.polygons, label["segments"])
        np.testing.assert_array_equal(sample.keypoints, label["keypoints"], strict=True)


def test_classification_samples_match_ultralytics(create_dataset, read_task_dataset):
    from ultralytics.data.dataset import ClassificationDataset
    from ultralytics.utils import DEFAULT_CFG

    root, names = create_dataset("classify", train=8), {0: "1-disc", 1: "0-block"}
    samples = read_task_dataset(root, "classify", names=names).splits["train"]
    expected = ClassificationDataset(root / "train", DEFAULT_CFG, names=names).samples
    assert [(str(sample.image), sample.classes[0]) for sample in samples] == [
        sample[:2] for sample in expected
    ]


def test_reading_imports_neither_torch_nor_ultralytics(create_dataset, tmp_path):
    code = (
        "import sys; from slimcore.data import dataset, reader, summary, synthetic;"
        "reader.read_dataset(sys.argv[1], dataset.DatasetRequirements(task='detect'));"
        "print({'torch', 'ultralytics'} & set(sys.modules))"
    )
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    output = subprocess.check_output(
        [sys.executable, "-c", code, create_dataset()], env=environment, text=True
    )
    assert output.strip() == "set()"


def test_reading_does_not_modify_dataset(create_dataset, read_task_dataset):
    root = create_dataset()
    image = root / "images/train/00000.jpg"
    image.write_bytes(image.read_bytes() + b"trailer")
    image.with_suffix(".npy").write_bytes(b"stale")
    (root / "labels/train.cache").write_bytes(b"stale")

    def read_tree_state():
        return {
            path: (path.stat().st_ctime_ns, path.is_file() and path.read_bytes())
            for path in [root, *root.rglob("*")]
        }

    before = read_tree_state()
    assert len(read_task_dataset(root).splits["train"]) == 4
    assert read_tree_state() == before


def test_digest_is_independent_of_location(create_dataset, read_task_dataset, tmp_path):
    root = create_dataset()
    copy = shutil.copytree(root, tmp_path / "copy", copy_function=shutil.copy)
    assert read_task_dataset(copy).digest == read_task_dataset(root).digest


@pytest.mark.parametrize("change", ["label", "image", "name", "split"])
def test_digest_changes_with_content(create_dataset, read_task_dataset, change):
    root = create_dataset()
    before = read_task_dataset(root).digest
    if change == "label":
        (root / "labels/val/00000.txt").write_text("0 0.5 0.5 0.2 0.2")
    elif change == "image":
        image = root / "images/val/00000.jpg"
        status, data = image.stat(), bytearray(image.read_bytes())
        data[-10] ^= 1
        image.write_bytes(data)
        os.utime(image, ns=(status.st_atime_ns, status.st_mtime_ns))
    elif change == "name":
        (root / "data.yaml").write_text((root / "data.yaml").read_text().replace("disc", "disk"))
    else:
        for file in root.glob("*/train/00003.*"):
            file.rename(file.parent.parent / "val" / file.name)
    assert read_task_dataset(root).digest != before


def test_leaked_val_image_produces_warning(create_dataset, read_task_dataset):
    root = create_dataset()
    shutil.copy(root / "images/train/00000.jpg", root / "images/val/00001.jpg")
    (warning,) = read_task_dataset(root).warnings
    assert "also in train" in warning
    assert "val/00001.jpg" in warning


def test_summary_counts_empty_and_missing_labels_as_background(create_dataset, read_task_dataset):
    root = create_dataset(train=3)
    (root / "labels/train/00000.txt").write_text("1 .5 .5 .1 .1\n1 .2 .2 .1 .1\n")
    (root / "labels/train/00001.txt").write_text(" \n")
    (root / "labels/train/00002.txt").unlink()
    expected = SplitSummary(images=3, objects=2, backgrounds=2, classes={"0-block": 0, "1-disc": 2})
    assert summarize_dataset(read_task_dataset(root))["train"] == expected


@pytest.mark.skipif("SLIMSWEEP_FIXTURES" not in os.environ, reason="SLIMSWEEP_FIXTURES is not set")
@pytest.mark.parametrize(
    ("name", "task", "counts"),
    [
        ("ships", "obb", [(640, 690), (239, 263), (228, 259)]),
        ("thermal", "detect", [(960, 2094), (256, 584), (256, 598)]),
        ("nuclei", "segment", [(200, 1680), (48, 378), (48, 422)]),
    ],
)
def test_real_datasets_have_expected_counts(read_task_dataset, name, task, counts):
    summary = summarize_dataset(read_task_dataset(Path(os.environ["SLIMSWEEP_FIXTURES"], "data", name), task))
    assert [(split.images, split.objects) for split in summary.values()] == counts
