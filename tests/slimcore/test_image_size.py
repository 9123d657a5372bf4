import numpy as np
import pytest

from slimcore.image_size import format_image_size, parse_image_size, round_up_image_size


@pytest.mark.parametrize(
    "value", [[192, 320], (192, 320), [192.0, np.int64(320)], "192,320", "192x320", "192×320", "[192, 320]"]
)
def test_parse_image_size_returns_height_and_width(value):
    imgsz = parse_image_size(value)
    assert imgsz == (192, 320)
    assert {type(side) for side in imgsz} == {int}
    assert parse_image_size(format_image_size(imgsz)) == imgsz


@pytest.mark.parametrize("value", [320, 320.0, "320", [320], [320, 320], "320,320"])
def test_parse_image_size_returns_int_for_square(value):
    assert type(parse_image_size(value)) is int
    assert parse_image_size(value) == 320


@pytest.mark.parametrize(
    "value", [True, None, "", "auto", [], [3, 192, 320], [[192, 320]], 320.5, float("nan"), "192,", {"h": 64}]
)
def test_parse_image_size_rejects_other_forms(value):
    with pytest.raises(ValueError, match=r"Expected one integer, or \[height, width\]"):
        parse_image_size(value)


@pytest.mark.parametrize("value", [0, "-64", [16, 320], [320, 8224]])
def test_parse_image_size_rejects_side_out_of_range(value):
    with pytest.raises(ValueError, match="from 32 to 8192"):
        parse_image_size(value)


def test_round_up_image_size_rounds_each_side():
    assert round_up_image_size((180, 320), 32) == (192, 320)
    assert round_up_image_size((300, 320), 32) == 320
