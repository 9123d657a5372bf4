import shutil

import pytest

from slimcore.data.summary import summarize_dataset


@pytest.mark.parametrize("val", ["validation", "valid", "Val", "test"])
def test_val_aliases_and_system_directories_preserve_digest(create_dataset, read_task_dataset, val):
    root = create_dataset("classify")
    expected_digest = read_task_dataset(root, "classify").digest
    (root / "val").rename(root / val)
    for system_directory in (".ipynb_checkpoints", "__MACOSX"):
        shutil.copytree(root / "train/1-disc", root / "train" / system_directory)
    assert read_task_dataset(root, "classify").digest == expected_digest


def test_class_missing_from_val_preserves_class_ids(create_dataset, read_task_dataset):
    root = create_dataset("classify")
    shutil.rmtree(root / "val/0-block")
    assert summarize_dataset(read_task_dataset(root, "classify"))["val"].classes == {
        "0-block": 0,
        "1-disc": 1,
    }


@pytest.mark.parametrize(
    ("head", "classes"), [(["1-disc", "other", "0-block"], [2, 0]), (["tench", "goldfish"], [0, 1])]
)
def test_class_directories_match_head_by_name_or_order(create_dataset, read_task_dataset, head, classes):
    dataset = read_task_dataset(create_dataset("classify"), "classify", names=dict(enumerate(head)))
    assert [sample.classes[0] for sample in dataset.splits["val"]] == classes
    assert list(dataset.names.values()) == head
    assert ("['other']" if "other" in head else "are mapped to") in dataset.warnings[0]


def test_decomposed_directory_names_match_head(create_dataset, read_task_dataset):
    root = create_dataset("classify")
    for split in ("train", "val"):
        (root / split / "1-disc").rename(root / split / "cafe\u0301")
    dataset = read_task_dataset(root, "classify", names={0: "caf\u00e9", 1: "0-block"})
    assert [sample.classes[0] for sample in dataset.splits["val"]] == [1, 0]


def test_class_missing_from_head_is_rejected(create_dataset, get_error_message):
    message = get_error_message(create_dataset("classify"), "classify", names={0: "0-block", 1: "ring"})
    assert "['1-disc']" in message
    assert "['0-block', 'ring']" in message


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("val/1-disc", "val/ring", "'ring' is not one of"),
        ("train/1-disc/00001.jpg", "train/00001.jpg", "has no class"),
        ("val", "extra", "no val directory"),
        ("train", "extra", "no train directory"),
    ],
)
def test_unclassified_images_and_missing_splits_are_rejected(
    create_dataset, get_error_message, old, new, cause
):
    root = create_dataset("classify")
    (root / old).rename(root / new)
    assert cause in get_error_message(root, "classify")


def test_unlabelled_test_directory_is_skipped(create_dataset, read_task_dataset):
    root = create_dataset("classify")
    shutil.copytree(root / "val/1-disc", root / "test")
    dataset = read_task_dataset(root, "classify")
    assert list(dataset.splits) == ["train", "val"]
    assert "test split is skipped" in dataset.warnings[0]


def test_yaml_is_rejected_for_classification(create_dataset, get_error_message):
    assert "classification model needs" in get_error_message(create_dataset() / "data.yaml", "classify")


@pytest.mark.parametrize(("head", "classes"), [(None, [0, 2]), (["dog", "no", "cat"], [2, 0])])
def test_platform_export_names_are_read_from_hidden_file(create_dataset, read_task_dataset, head, classes):
    root = create_dataset("classify")
    for split in ("train", "val"):
        (root / split / "0-block").rename(root / split / "000000")
        (root / split / "1-disc").rename(root / split / "000002")
    (root / ".ndjson.yaml").write_text("names: {0: cat, 1: no, 2: dog}\nhash: abc\n")
    dataset = read_task_dataset(root, "classify", names=head and dict(enumerate(head)))
    assert list(dataset.names.values()) == (head or ["cat", "no", "dog"])
    assert [sample.classes[0] for sample in dataset.splits["val"]] == classes
