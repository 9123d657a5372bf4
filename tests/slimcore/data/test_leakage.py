import shutil
from dataclasses import replace

import pytest

from slimcore.data.dataset import DatasetRequirements
from slimcore.data.digest import compute_dataset_digest
from slimcore.data.reader import read_dataset
from slimcore.errors import SlimError


def copy_samples(root, source_split, destination_split, count):
    for index in range(count):
        for file in list(root.glob(f"*/{source_split}/{index:05}.*")):
            shutil.copy(file, file.parents[1] / destination_split)


def write_yaml(root, **splits):
    lines = [f"{split}: images/{directory}" for split, directory in splits.items()]
    (root / "data.yaml").write_text("\n".join([*lines, "nc: 2"]))


def test_mostly_leaked_val_is_rejected(create_dataset, read_task_dataset, get_error_message):
    root = create_dataset(val=4)
    copy_samples(root, "train", "val", 2)
    assert (
        read_task_dataset(root)
        .warnings[0]
        .startswith("Images of val that are also in train, and inflate its score: 2,")
    )
    copy_samples(root, "train", "val", 3)
    assert "3 of the 4 val images are also in train" in get_error_message(root)


def test_leaked_classification_val_is_rejected(create_dataset, get_error_message):
    root = create_dataset("classify")
    shutil.copytree(root / "train", root / "val", dirs_exist_ok=True)
    assert "val images are also in train" in get_error_message(root, "classify")


def test_val_equal_to_train_is_accepted_only_for_a_stored_digest(create_dataset, read_task_dataset):
    root, requirements = create_dataset(), DatasetRequirements(task="detect")
    write_yaml(root, train="train", val="val")
    independent_dataset = read_task_dataset(root)
    train = independent_dataset.splits["train"]
    stored_digest = compute_dataset_digest(
        replace(independent_dataset, splits={"train": train, "val": train})
    )
    write_yaml(root, train="train", val="train")
    with pytest.raises(SlimError, match="4 of the 4 val images"):
        read_dataset(root, requirements, accepted_digest=independent_dataset.digest)
    assert "also in train" in read_dataset(root, requirements, accepted_digest=stored_digest).warnings[0]


@pytest.mark.parametrize("other_split", ["train", "val"])
def test_leaked_test_split_is_skipped_and_stays_in_the_digest(create_dataset, read_task_dataset, other_split):
    root = create_dataset()
    write_yaml(root, train="train", val="val", test=other_split)
    dataset = read_task_dataset(root)
    assert list(dataset.splits) == ["train", "val"]
    assert dataset.warnings[0].startswith("The test split is skipped")
    assert f"also occur in {other_split}," in dataset.warnings[0]
    listed_splits = dataset.splits | {"test": dataset.splits[other_split]}
    assert dataset.digest == compute_dataset_digest(replace(dataset, splits=listed_splits))


def test_leaked_test_images_are_excluded(create_dataset, read_task_dataset):
    root = create_dataset(test=4)
    copy_samples(root, "val", "test", 1)
    dataset = read_task_dataset(root)
    assert [sample.image.stem for sample in dataset.splits["test"]] == ["00001", "00002", "00003"]
    assert "1 of its 4 images also occur in val" in dataset.warnings[0]
