"""A dataset that exceeds a size limit is rejected within memory and CPU time limits."""

import os
import struct
import subprocess
import sys

import pytest
from PIL import Image

from slimcore.data.discovery import MAX_LIST_MIB
from slimcore.data.image_validation import MAX_IMAGE_MIB, MAX_PAGES
from slimcore.data.label_reader import MAX_LABEL_MIB
from slimcore.data.paths import MAX_DIRECTORY_DEPTH

RESOURCE_LIMITED_SCRIPT = """
import resource, sys
from slimcore.data.dataset import DatasetRequirements
from slimcore.data.reader import read_dataset
from slimcore.errors import SlimError
resource.setrlimit(resource.RLIMIT_DATA, (400 << 20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
for root in sys.argv[1:]:
    try:
        read_dataset(root, DatasetRequirements(task="detect"))
        print("accepted")
    except SlimError as error:
        print(error)
"""


def create_size_setter(mib):
    return lambda file: (file.touch(), os.truncate(file, (mib << 20) + 1))


def create_text_writer(text, repeat_count):
    return lambda file: file.write_text(text * repeat_count)


def create_nested_directories(directory):
    directory.joinpath(*"a" * (MAX_DIRECTORY_DEPTH + 1)).mkdir(parents=True)


def create_doubly_linked_directories(directory):
    for _ in range(MAX_DIRECTORY_DEPTH - 2):
        (directory / "a").mkdir(parents=True)
        (directory / "b").symlink_to("a")
        directory /= "a"


def write_huge_bitmap(file):
    Image.new("RGB", (16, 16)).save(file)
    data = file.read_bytes()
    file.write_bytes(data[:18] + struct.pack("<ii", 13_300, 13_300) + data[26:])


def write_multipage_tiff(file):
    """Write the TIFF directly, because Pillow takes seconds for this many pages."""
    tags = [(256, 16), (257, 16), (258, 8), (262, 1), (273, 8), (279, 256)]
    page = struct.pack("<H", len(tags)) + b"".join(struct.pack("<HHII", tag, 4, 1, n) for tag, n in tags)
    starts = [264 + index * (len(page) + 4) for index in range(2 * MAX_PAGES)]
    pages = b"".join(page + struct.pack("<I", start) for start in [*starts[1:], 0])
    file.write_bytes(b"II*\0" + struct.pack("<I", starts[0]) + bytes(256) + pages)


CASES = [
    ("labels/val/00000.txt", create_size_setter(MAX_LABEL_MIB), "16 MiB"),
    ("labels/val/00000.txt", create_text_writer("0 1 1 1 1\n", 1_500_000), "200,000 lines"),
    ("labels/val/00000.txt", create_text_writer(".1 ", 5_000_001), "1,000,000 characters"),
    ("list.txt", create_size_setter(MAX_LIST_MIB), "256 MiB"),
    ("list.txt", create_text_writer("ab\n", 10_000_000), "5,000,000 lines"),
    ("list.txt", create_text_writer("a/", 1_000_000), "4,096 characters"),
    ("images/val/deep", create_nested_directories, "32 nested directories"),
    ("images/val/linked", create_doubly_linked_directories, "100 times"),
    ("images/val/a.jpg", create_size_setter(MAX_IMAGE_MIB), "1024 MiB"),
    ("images/val/a.bmp", write_huge_bitmap, "175,000,000 pixels"),
    ("images/val/a.tif", write_multipage_tiff, "1,024 pages"),
]


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on memory")
def test_oversized_input_is_rejected_within_resource_limits(create_dataset, tmp_path):
    roots = [create_dataset(name=str(index)) for index in range(len(CASES))]
    for root, (name, create_invalid_input, _) in zip(roots, CASES, strict=True):
        (root / "data.yaml").write_text("train: images/train\nval: [images/val, list.txt]\nnc: 2\n")
        (root / "list.txt").touch()
        create_invalid_input(root / name)
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "OPENBLAS_NUM_THREADS": "1"}
    output = subprocess.check_output(
        [sys.executable, "-c", RESOURCE_LIMITED_SCRIPT, *roots], env=environment, text=True
    )
    for message, root, (name, _, limit) in zip(output.splitlines(), roots, CASES, strict=True):
        assert message.startswith(str(root / name))
        assert f"over the limit of {limit}" in message


def test_deeply_nested_listed_path_is_reported_as_missing(create_dataset, get_error_message):
    root = create_dataset()
    (root / "data.yaml").write_text("train: list.txt\nval: images/val\nnc: 2\n")
    (root / "list.txt").write_text("a/" * 2000 + "b.jpg")
    assert get_error_message(root).startswith(f"{root}/list.txt:1: ")
