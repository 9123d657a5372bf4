import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slimcore.data.clipping import COORDINATE_TOLERANCE, convert_to_corners
from slimcore.data.dataset_warnings import DatasetWarnings
from slimcore.data.label_parser import LabelFormat
from slimcore.data.label_reader import MAX_LABEL_MIB, read_annotations
from slimcore.errors import SlimError

FAST_SETTINGS = settings(max_examples=150, derandomize=True, deadline=None, database=None)
SQUARE = ".1 .1 .3 .1 .3 .3 .1 .3"


@pytest.fixture(scope="module")
def parse_labels(tmp_path_factory):
    file = tmp_path_factory.mktemp("labels") / "a.txt"

    def parse_labels(text, task="detect", kpt_shape=None):
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        warnings = DatasetWarnings()
        label_format = LabelFormat(task=task, class_count=2, kpt_shape=kpt_shape)
        annotations = read_annotations(file, label_format, warnings)
        return annotations, warnings.format_warnings()

    return parse_labels


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff1 0.5 0.25 0.2 0.1\r\n",
        "\n\n 1.0\t0.5\t0.25  0.2 0.1 \n\n",
        "1e0 5e-1 .25 +0.2 1.0E-1\r",
        "1\u00a00.5 0.25 0.2 0.1",
        "1 0.5 0.25 0.2 0.1\n1 0.50 0.25 0.2 0.1",
        "1 0.4 0.2 0.6 0.2 0.5 0.3",
    ],
)
def test_equivalent_rows_parse_to_same_box(parse_labels, text):
    annotations, _ = parse_labels(text)
    assert annotations.classes.tolist() == [1]
    np.testing.assert_allclose(annotations.boxes, [[0.5, 0.25, 0.2, 0.1]], atol=1e-6)


@pytest.mark.parametrize(
    ("row", "task", "cause"),
    [
        ("10 10 50 10 50 30 10 30 ship 0", "obb", "convert_dota_to_yolo_obb"),
        ("10 10 50 10 50 30 10 30 1 0", "obb", "DOTA"),
        ("imagesource:GoogleEarth", "obb", "DOTA"),
        ("0,.1,.1,.3,.1,.3,.3,.1,.3", "obb", "comma-separated"),
        ("0 10 10 50 10 50 30 10 30", "obb", "pixel"),
        ("0 .5 .5 .2 .2", "obb", "four corners"),
        ("0 .5 .5 .2 .2 1.57", "obb", "angle"),
        ("0 .5 .5 .2 .2", "segment", "detection box"),
        ("0 .5 .5 .2 .2 .93", "detect", "confidence"),
        ("0 .5 .5 .2", "detect", "4 columns"),
        ("0 0,5 0,5 0,2 0,2", "detect", "decimal commas"),
        ("0;0.5;0.5;0.2;0.2", "detect", "semicolon"),
        ("car .5 .5 .2 .2", "detect", "name 'car'"),
        ("<annotation>", "detect", "XML"),
        ("2 .5 .5 .2 .2", "detect", "class 2 is out of range for `names`, which has classes 0 to 1"),
        ("-1 .5 .5 .2 .2", "detect", "non-negative integer"),
        ("0.5 .5 .5 .2 .2", "detect", "non-negative integer"),
        ("0 nan .5 .2 .2", "detect", "NaN"),
        ("0 .5 .5 -.2 .2", "detect", "negative"),
        ("0 .5 .5 .2 .2 .4 .4 2 .6 .6 2", "detect", "kpt_shape"),
        ("0 .5 .5 .2 .2 .4 .4 2 .6 .6 2", "segment", "keypoints"),
        ("0 .5 .5 .2 .2", "pose", "needs 8"),
        ("0 .5 .5 .2 .2 40 40 2", "pose", "pixel"),
        (b"0 .5 .5 .2 \xff", "detect", "UTF-8"),
    ],
)
def test_invalid_row_error_reports_line_and_likely_format(parse_labels, row, task, cause):
    text = b"\n" + (row if isinstance(row, bytes) else row.encode())
    with pytest.raises(SlimError, match=r"a\.txt:2: ") as error:
        parse_labels(text, task, (1, 3) if task == "pose" else None)
    assert cause in str(error.value)


def test_oversized_label_file_is_rejected(parse_labels):
    with pytest.raises(SlimError, match="over the limit"):
        parse_labels(bytes((MAX_LABEL_MIB << 20) + 1))


def test_boxes_are_clipped_only_beyond_tolerance(parse_labels):
    annotations, (clipped, removed) = parse_labels("0 .905 .5 .2 .2\n1 1.05 .5 .3 .2\n0 1.5 .5 .2 .2")
    np.testing.assert_allclose(annotations.boxes, [[0.905, 0.5, 0.2, 0.2], [0.95, 0.5, 0.1, 0.2]], atol=1e-6)
    assert clipped.endswith("a.txt:2")
    assert removed.endswith("a.txt:3")


def test_clipping_preserves_oriented_box_edge_directions(parse_labels):
    (polygon,) = parse_labels("0 -.1 .5 .1 .3 .4 .6 .2 .8", "obb")[0].polygons
    np.testing.assert_allclose(polygon, [[0, 0.6], [0, 0.4], [0.1, 0.3], [0.4, 0.6], [0.2, 0.8]], atol=1e-6)


def test_polygons_with_equal_boxes_are_not_duplicates(parse_labels):
    annotations, (warning,) = parse_labels(f"0 {SQUARE}\n0 .1 .1 .3 .1 .3 .3\n0 {SQUARE}", "segment")
    assert [len(polygon) for polygon in annotations.polygons] == [4, 3]
    assert warning.startswith("Duplicate rows removed: 1")


def test_mixed_boxes_and_polygons_are_reduced_to_boxes(parse_labels, create_dataset, read_task_dataset):
    annotations, _ = parse_labels(f"0 {SQUARE}\n1 .5 .5 .2 .2")
    np.testing.assert_allclose(annotations.boxes, [[0.2] * 4, [0.5, 0.5, 0.2, 0.2]], atol=1e-6)
    root = create_dataset("segment")
    (root / "labels/train/00000.txt").write_text("1 .5 .5 .2 .2")
    assert not any(sample.polygons for sample in read_task_dataset(root).splits["train"])


@pytest.mark.parametrize(
    ("keypoints", "dimensions"), [(".5 .5 1 1.2 .5 2 -1 -1 0", 3), (".5 .5 1.2 .5 -1 -1", 2)]
)
def test_keypoints_outside_image_become_unlabelled(parse_labels, keypoints, dimensions):
    annotations, (warning,) = parse_labels(f"0 .5 .5 .2 .2 {keypoints}", "pose", (3, dimensions))
    assert annotations.keypoints.tolist() == [[[0.5, 0.5, 1], [0, 0, 0], [0, 0, 0]]]
    assert "unlabelled: 1," in warning


@FAST_SETTINGS
@given(
    st.lists(st.lists(st.tuples(*[st.floats(-1, 1.875, width=32)] * 2), min_size=3, max_size=6), max_size=4)
)
def test_arbitrary_polygons_are_clipped_with_matching_boxes(parse_labels, polygons):
    text = "\n".join("0 " + " ".join(f"{x} {y}" for x, y in points) for points in polygons)
    annotations, _ = parse_labels(text, "segment")
    for box, points in zip(convert_to_corners(annotations.boxes), annotations.polygons, strict=True):
        assert np.abs(points - 0.5).max() <= 0.5 + COORDINATE_TOLERANCE + 1e-6
        np.testing.assert_allclose(box, [*points.min(axis=0), *points.max(axis=0)], atol=1e-6)


TOKENS = st.sampled_from(["0", "1", ".5", ".25", "2", "-1", "1e99", "inf", "x", ",", "\n", "\0"])


@FAST_SETTINGS
@given(st.lists(TOKENS, max_size=14).map(" ".join) | st.binary(), st.sampled_from(["detect", "obb", "pose"]))
def test_arbitrary_text_returns_annotations_or_one_line_error(parse_labels, text, task):
    try:
        annotations, _ = parse_labels(text, task, (1, 3))
        is_valid = (
            annotations.boxes.shape == (len(annotations.classes), 4) and np.isfinite(annotations.boxes).all()
        )
    except SlimError as error:
        is_valid = "a.txt:" in str(error) and len(str(error).splitlines()) == 1
    assert is_valid


def test_error_counts_all_invalid_label_files(create_dataset, get_error_message):
    root = create_dataset()
    for label in root.glob("labels/train/*"):
        label.write_text("\n7 .5 .5 .2 .2")
    message = get_error_message(root)
    assert message.startswith(f"{root}/labels/train/00000.txt:2: class 7")
    assert f"Other invalid label files: 3, such as {root}/labels/train/00001.txt:2, " in message
