import pytest


def write_yaml(root, text):
    (root / "data.yaml").write_text(f"train: images/train\nval: images/val\n{text}\n")
    return root


@pytest.mark.parametrize(
    ("text", "head", "names"),
    [
        ("names: {1: b, '0': a}", None, ["a", "b"]),
        ("names: [no, on, 007, null, 1.10]", None, ["no", "on", "007", "null", "1.10"]),
        ("names: [no, 007, 1.10]", ["False", "7", "1.1"], ["no", "007", "1.10"]),
        ("names: [cafe\u0301, B]", ["caf\u00e9", "b"], ["cafe\u0301", "B"]),
        ("nc: 2.0", None, ["class_0", "class_1"]),
        ("nc: 2", ["a", "b"], ["a", "b"]),
    ],
)
def test_class_names_are_resolved(create_dataset, read_task_dataset, text, head, names):
    dataset = read_task_dataset(write_yaml(create_dataset(), text), names=head and dict(enumerate(head)))
    assert list(dataset.names.items()) == list(enumerate(names))
    assert not [warning for warning in dataset.warnings if "are mapped to" in warning]


def test_renamed_classes_produce_warning(create_dataset, read_task_dataset):
    (warning,) = read_task_dataset(
        write_yaml(create_dataset(), "names: [a, boat]"), names={0: "a", 1: "ship"}
    ).warnings
    assert "['boat']" in warning
    assert "['ship']" in warning


@pytest.mark.parametrize(
    ("text", "requirements", "fragments"),
    [
        ("names: [a, b]", {"names": {0: "x"}}, ["2 classes ['a', 'b']", "1 ['x']"]),
        ("names: [a, b]", {"names": {0: "B", 1: "A"}}, ["class 0 in the dataset", "class 1 in the model"]),
        ("names: {1: a, 2: b}", {}, ["no class 0"]),
        ("names: a, b", {}, ["[cat, dog]"]),
        ("names:", {}, ["no classes"]),
        ("nc: 3\nnames: [a, b]", {}, ["is 3", "has 2"]),
        ("nc: 9999999999", {}, ["100,000"]),
        ("channels: 1\nnc: 2", {"channels": 3}, ["with 1", "takes 3"]),
        ("kpt_shape: [3, 3]\nnc: 2", {"task": "pose", "kpt_shape": (17, 3)}, ["[3, 3]", "[17, 3]"]),
        ("kpt_shape: [3, 4]\nnc: 2", {"task": "pose"}, ["2 or 3"]),
        ("flip_idx: [1, 2, 3]\nnc: 2", {"task": "pose", "kpt_shape": (3, 3)}, ["0 to 2"]),
        ("kpt_oks_sigmas: [1]\nnc: 2", {"task": "pose", "kpt_shape": (3, 3)}, ["1 values for 3"]),
    ],
)
def test_mismatch_error_reports_line_and_both_values(
    tmp_path, get_error_message, text, requirements, fragments
):
    message = get_error_message(write_yaml(tmp_path, text), **requirements)
    assert message.startswith(f"{tmp_path}/data.yaml:3: ")
    assert [fragment for fragment in fragments if fragment not in message] == []


def test_missing_split_error_names_key(tmp_path, get_error_message):
    (tmp_path / "data.yaml").write_text("train: images\nnc: 1\n")
    assert "`val` is missing" in get_error_message(tmp_path)


def test_pose_settings_are_stored_in_dataset(create_dataset, read_task_dataset):
    root = write_yaml(create_dataset("pose"), "nc: 2\nflip_idx: [0, 2, 1]\nkpt_oks_sigmas: [1e-1, 0.2, 1]")
    dataset = read_task_dataset(root, "pose", kpt_shape=(3, 3))
    assert (dataset.kpt_shape, dataset.flip_idx, dataset.oks_sigmas) == ((3, 3), (0, 2, 1), (0.1, 0.2, 1))


def test_single_cls_maps_all_classes_to_zero(create_dataset, read_task_dataset):
    dataset = read_task_dataset(
        write_yaml(create_dataset(), "names: [a]"), names={0: "item"}, single_cls=True
    )
    assert dataset.names == {0: "item"}
    assert {cls for sample in dataset.splits["train"] for cls in sample.classes} == {0}


def test_class_filter_without_matches_is_rejected(create_dataset, get_error_message):
    assert "classes [2]" in get_error_message(write_yaml(create_dataset(), "nc: 3"), classes=(2,))


@pytest.mark.parametrize(
    ("text", "line"), [("nc: 1\ntrian: a\nval: a", 2), ("train: a\nval: a\nclass_names: [a]", 3)]
)
def test_misspelled_key_error_reports_its_line(tmp_path, get_error_message, text, line):
    (tmp_path / "data.yaml").write_text(text)
    assert get_error_message(tmp_path).startswith(f"{tmp_path}/data.yaml:{line}: ")


def test_absent_class_produces_warning_unless_excluded(create_dataset, read_task_dataset):
    root = write_yaml(create_dataset(), "names: [a, b, c]")
    for label in root.glob("labels/val/*"):
        label.write_text("0 .5 .5 .2 .2")
    train, val = read_task_dataset(root).warnings
    assert ("in train" in train, train.endswith(": 1, ['c']")) == (True, True)
    assert ("in val" in val, val.endswith(": 2, ['b', 'c']")) == (True, True)
    assert read_task_dataset(root, classes=(0,)).warnings == ()
    assert read_task_dataset(root, single_cls=True, names={0: "a", 1: "b"}).warnings == ()
