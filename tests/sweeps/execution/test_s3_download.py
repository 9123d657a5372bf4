"""Only a dataset's own objects are downloaded, for every way that its YAML can reference them."""

from pathlib import Path

import pytest

from slimcore.data.dataset_config import find_dataset_yaml, read_dataset_config
from slimcore.data.dataset_warnings import DatasetWarnings
from slimcore.data.discovery import DatasetLayout
from slimcore.errors import SlimError
from sweeps.execution.data_transfer import fetch_from_s3
from tracking.storage.path import StoragePath

UNRELATED_FILES = dict.fromkeys(
    ["backup.tar", "runs/old/images/a.jpg", "set/notes/a.txt", "set/other/a.jpg"], ""
)


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path


def upload_files(uri, files):
    for name, text in files.items():
        (StoragePath.from_uri(uri) / name).write(text.encode())


def list_downloads(cache_directory):
    files = (path for path in cache_directory.rglob("*") if path.is_file())
    return {str(path).partition("/my sweep/")[2] for path in files}


def create_files(*names):
    return dict.fromkeys(names, "content")


@pytest.mark.parametrize(
    ("yaml_text", "files"),
    [
        pytest.param(
            "train: images/t\nval: images/v\ntest: images/absent",
            create_files(
                "set/images/t/x/a.jpg", "set/labels/t/x/a.txt", "set/images/v/b.jpg", "set/labels/v/b.txt"
            ),
            id="directories",
        ),
        pytest.param(
            "train: ../train/images\nval: ../valid/images",
            create_files(
                "set/train/images/a.jpg",
                "set/train/labels/a.txt",
                "set/valid/images/b.jpg",
                "set/valid/labels/b.txt",
            ),
            id="roboflow",
        ),
        pytest.param(
            "path: ../pool\ntrain: [t]\nval: 'Images\\V'",
            create_files("pool/t/a.JPG", "pool/t/a.txt", "pool/images/v/船.jpg", "pool/Labels/v/船.TXT"),
            id="sibling root, backslash and case",
        ),
        pytest.param(
            "train: t.txt\nval: v.txt",
            {"set/t.txt": "\ufeff./other/b.jpg\r\n", "set/v.txt": "data/images/c.jpg\n"}
            | create_files("set/other/b.jpg", "set/other/b.txt", "set/images/c.jpg", "set/images/c.txt"),
            id="image lists",
        ),
    ],
)
def test_download_contains_exactly_referenced_files(s3_uri, cache_directory, yaml_text, files):
    files = files | {"set/data.yaml": f"{yaml_text}\nnames: [ship]"}
    upload_files(s3_uri, UNRELATED_FILES | files)
    local_yaml = Path(fetch_from_s3(f"{s3_uri}/set/data.yaml", is_dataset=True))
    assert list_downloads(cache_directory) == files.keys()
    layout = DatasetLayout(*read_dataset_config(local_yaml), DatasetWarnings())
    assert [pair.label.read_text() for split in ("train", "val") for pair in layout.list_pairs(split)] == [
        "content"
    ] * 2


def test_download_resolves_directory_to_yaml_and_tracks_edits(s3_uri, cache_directory):
    files = create_files("set/t/a.jpg", "set/t/a.txt", "set/v/b.jpg")
    upload_files(
        s3_uri, UNRELATED_FILES | files | {"set/hyp.yaml": "", "set/data.yaml": "{train: t, val: v, nc: 1}"}
    )
    assert find_dataset_yaml(Path(fetch_from_s3(f"{s3_uri}/set", is_dataset=True))).name == "data.yaml"
    assert list_downloads(cache_directory) == {*files, "set/data.yaml"}
    upload_files(s3_uri, {"set/data.yaml": "{train: t, val: other, nc: 1}"})
    fetch_from_s3(f"{s3_uri}/set", is_dataset=True)
    assert list_downloads(cache_directory) == {*files, "set/data.yaml", "set/other/a.jpg"} - {"set/v/b.jpg"}


def test_classification_directory_downloads_only_its_splits(s3_uri, cache_directory):
    files = create_files("set/train/cat/a.jpg", "set/valid/cat/b.jpg", "set/.ndjson.yaml")
    upload_files(s3_uri, UNRELATED_FILES | files)
    assert Path(fetch_from_s3(f"{s3_uri}/set", is_dataset=True), "train/cat/a.jpg").exists()
    assert list_downloads(cache_directory) == files.keys()


def test_errors_name_s3_objects_and_download_nothing_else(s3_uri, cache_directory):
    upload_files(s3_uri, UNRELATED_FILES | {"data.yaml": "{train: absent, val: absent, nc: 1}"})
    for name, message in [
        ("data.yaml", f"^{s3_uri}/data.yaml:1: `train` is not at {s3_uri}/absent"),
        ("backup.tar", f"^{s3_uri}/backup.tar is an archive"),
        ("runs", f"^{s3_uri}/runs has no YAML"),
    ]:
        with pytest.raises(SlimError, match=message):
            fetch_from_s3(f"{s3_uri}/{name}", is_dataset=True)
    with pytest.raises(SlimError, match="is a directory"):
        fetch_from_s3(f"{s3_uri}/runs")
    assert list_downloads(cache_directory) == {"data.yaml"}


def test_yaml_at_bucket_root_does_not_download_bucket(s3_uri, cache_directory):
    prefix = s3_uri.removeprefix("s3://bucket/")
    upload_files(s3_uri, UNRELATED_FILES)
    upload_files("s3://bucket", {"data.yaml": f"{{path: {prefix}, train: set/other, val: set/other, nc: 1}}"})
    fetch_from_s3("s3://bucket/data.yaml", is_dataset=True)
    assert {path.name for path in cache_directory.rglob("*") if path.is_file()} == {"data.yaml", "a.jpg"}
