import io
import os
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from slimcore.data import image_scan
from slimcore.data.image_validation import MAX_IMAGE_MIB, read_image_header
from slimcore.errors import SlimError

SUFFIXES = ["jpg", "png", "bmp", "tif", "webp"]


def create_noise_image(width=48, height=32):
    return Image.fromarray(np.random.default_rng(0).integers(0, 255, (height, width, 3), dtype=np.uint8))


@pytest.mark.parametrize("orientation", [1, 3, 6])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_header_shape_equals_decoded_shape(tmp_path, suffix, orientation):
    from ultralytics.utils.patches import imread

    exif = Image.Exif()
    exif[0x0112] = orientation
    create_noise_image().save(file := tmp_path / f"a.{suffix}", exif=exif)
    assert read_image_header(file)[:2] == imread(file).shape[:2]


@pytest.mark.parametrize("fraction", [0, 0.05, 0.7])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_truncated_image_is_rejected(tmp_path, suffix, fraction):
    create_noise_image().save(file := tmp_path / f"a.{suffix}")
    os.truncate(file, int(file.stat().st_size * fraction))
    with pytest.raises(SlimError, match=rf"a\.{suffix} is truncated"):
        read_image_header(file)


@pytest.mark.parametrize("progressive", [False, True])
def test_jpeg_thumbnail_end_marker_is_ignored(tmp_path, progressive):
    create_noise_image(10, 10).save(thumbnail := io.BytesIO(), "JPEG")
    create_noise_image().save(
        file := tmp_path / "a.jpg", comment=thumbnail.getvalue(), progressive=progressive
    )
    original = file.read_bytes()
    file.write_bytes(original + b"camera trailer")
    assert read_image_header(file)[:2] == (32, 48)
    file.write_bytes(original[:-200] + bytes(200))
    with pytest.raises(SlimError, match="truncated"):
        read_image_header(file)


@pytest.mark.parametrize(("size", "cause"), [(9, "minimum is 10"), (13_300, "tiles"), (100_000, "tiles")])
def test_image_size_limits_are_checked_from_header(create_dataset, get_error_message, size, cause):
    root = create_dataset()
    create_noise_image().save(file := root / "images/val/a.png")
    data = file.read_bytes()
    chunk = b"IHDR" + struct.pack(">II", size, size) + data[24:29]
    file.write_bytes(data[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[33:])
    assert cause in get_error_message(root)


@pytest.mark.parametrize(
    ("create_invalid_file", "cause"),
    [
        (lambda file: file.symlink_to("missing"), "Repair the link"),
        (os.mkfifo, "not a regular file"),
        (lambda file: create_noise_image().save(file, "GIF"), "GIF"),
        (lambda file: (file.touch(), os.truncate(file, (MAX_IMAGE_MIB << 20) + 1)), "over the limit"),
    ],
)
def test_invalid_image_error_names_file(create_dataset, get_error_message, create_invalid_file, cause):
    root = create_dataset()
    create_invalid_file(root / "images/val/a.jpg")
    message = get_error_message(root)
    assert message.startswith(f"{root}/images/val/a.jpg")
    assert cause in message


def test_error_counts_all_corrupt_images(create_dataset, get_error_message):
    root = create_dataset()
    for image in root.glob("images/train/*"):
        image.write_text("<html>")
    assert "Other unusable images: 3" in get_error_message(root)


def test_multispectral_channel_count_must_match_config(create_dataset, read_task_dataset, get_error_message):
    root = create_dataset()
    config_text = (root / "data.yaml").read_text()
    (root / "data.yaml").write_text(config_text + "channels: 1\n")
    assert read_task_dataset(root, channels=1).channels == 1
    (root / "data.yaml").write_text(config_text + "channels: 5\n")
    assert "has 3 channels" in get_error_message(root)
    for image in list(root.rglob("*.jpg")):
        band = Image.open(image).convert("L")
        band.save(image.with_suffix(".tiff"), save_all=True, append_images=[band] * 4)
        image.unlink()
    assert read_task_dataset(root, channels=5).channels == 5


def test_scan_reopens_only_changed_images(create_dataset, read_task_dataset, monkeypatch):
    root, opened = create_dataset(), []
    read_task_dataset(root)
    monkeypatch.setattr(
        image_scan, "read_image_header", lambda image: opened.append(image) or read_image_header(image)
    )
    create_noise_image().save(root / "images/val/00001.jpg")
    assert read_task_dataset(root).splits["val"][1].shape == (32, 48)
    assert opened == [root / "images/val/00001.jpg"]


@pytest.mark.parametrize("corrupt_content", [b"", b"\xff\0", b"[]", b'{"a": [1]}'])
def test_corrupt_header_cache_is_replaced(
    create_dataset, read_task_dataset, cache_directory, corrupt_content
):
    root = create_dataset()
    digest = read_task_dataset(root).digest
    (cache,) = cache_directory.rglob("*.json")
    valid_content = cache.read_bytes()
    cache.write_bytes(corrupt_content)
    assert read_task_dataset(root).digest == digest
    assert cache.read_bytes() == valid_content


def test_unwritable_header_cache_is_ignored(create_dataset, read_task_dataset, cache_directory):
    cache_directory.write_text("a file, where the directory should be")
    assert len(read_task_dataset(create_dataset()).splits["train"]) == 4
