import re
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slimcore import offline
from slimcore.data.dataset_config import read_dataset_config
from slimcore.data.dataset_warnings import DatasetWarnings
from slimcore.data.discovery import DatasetLayout
from slimcore.data.synthetic import generate
from slimcore.errors import SlimError

FAST_SETTINGS = settings(max_examples=80, derandomize=True, deadline=None, database=None)
NAMES = "names: [0-block, 1-disc]\n"
SPLITS = "train: images/train\nval: images/val\n"


def write_yaml(directory, text):
    (directory / "data.yaml").write_text(text + NAMES, encoding="utf-8")
    return directory / "data.yaml"


@pytest.mark.parametrize(
    "text",
    [
        "train: images\\train\nval: .\\images\\val\\\n",
        "train: Images/Train\nval: [images/val]\n",
        "train: images/train\nvalidation: images/val\ntest: None\n",
        "\ufefftrain: images/train\r\nval: images/val\r\ntest:\r\nnc: '2'\r\n",
        "path: ../set\n" + SPLITS,
        "path: set\n" + SPLITS,
        "path: images\ntrain: train\nval: val\n",
        "path: C:\\Users\\me\\data\n" + SPLITS,
        "path: /content/missing\n" + SPLITS,
    ],
)
def test_equivalent_path_spellings_preserve_digest(create_dataset, read_task_dataset, text):
    root = create_dataset()
    expected_digest = read_task_dataset(root).digest
    assert read_task_dataset(write_yaml(root, text)).digest == expected_digest


@pytest.mark.parametrize("path", ["", "path: .\n", "path: ''\n", "path: set\n"])
def test_yaml_directory_precedes_other_dataset_roots(create_dataset, read_task_dataset, monkeypatch, path):
    root, decoy = create_dataset(), create_dataset(name="decoy", seed=1)
    create_dataset(name="decoy/set", seed=2)
    monkeypatch.chdir(decoy)
    monkeypatch.setattr(offline, "get_user_datasets_directory", lambda: decoy)
    write_yaml(root, path + SPLITS)
    dataset = read_task_dataset("../set/data.yaml")
    assert dataset.root == root
    assert dataset.splits["val"][0].image == root / "images/val/00000.jpg"


@pytest.mark.parametrize("source", ["coco8.yaml", "coco8"])
def test_stock_yaml_resolves_against_user_datasets_directory(
    create_dataset, read_task_dataset, monkeypatch, source
):
    root = create_dataset(name="datasets/coco8")
    monkeypatch.setattr(offline, "get_user_datasets_directory", lambda: root.parent)
    dataset = read_task_dataset(source)
    assert (dataset.root, len(dataset.names)) == (root, 80)


def test_download_is_never_run(tmp_path, get_error_message):
    file = write_yaml(tmp_path, f"{SPLITS}download: open('{tmp_path}/ran', 'w')\n")
    message = get_error_message(file)
    assert f"{file}:1" in message
    assert "never run" in message
    assert not (tmp_path / "ran").exists()


def test_roboflow_paths_ignore_sibling_dataset(create_dataset, read_task_dataset, tmp_path):
    root = create_dataset()
    expected_digest = read_task_dataset(root).digest
    for old, new in (("train", "train"), ("val", "valid")):
        (root / new).mkdir()
        for subdirectory in ("images", "labels"):
            (root / subdirectory / old).rename(root / new / subdirectory)
    shutil.copytree(root / "valid", tmp_path / "train")
    write_yaml(root, "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nroboflow: {v: 1}\n")
    dataset = read_task_dataset(root)
    assert dataset.digest == expected_digest
    assert "test split is skipped" in dataset.warnings[0]


@pytest.mark.parametrize("line", ["./images/train/{}", "images\\train\\{}", '"ROOT/images/train/{}" '])
def test_image_list_is_read_and_missing_image_reports_line(
    create_dataset, read_task_dataset, get_error_message, line
):
    root = create_dataset()
    expected_digest = read_task_dataset(root).digest
    lines = [line.format(image.name).replace("ROOT", str(root)) for image in root.glob("images/train/*")]
    (root / "train.txt").write_text("\r\n".join([*lines, ""]), encoding="utf-8-sig")
    write_yaml(root, "train: train.txt\nval: images/val\n")
    assert read_task_dataset(root).digest == expected_digest
    (root / "images/train/00002.jpg").unlink()
    number = next(number for number, text in enumerate(lines, 1) if "00002" in text)
    assert get_error_message(root).startswith(f"{root}/train.txt:{number}:")


def test_split_combines_multiple_directories(create_dataset, read_task_dataset):
    root = create_dataset(test=3)
    file = write_yaml(root, "train: [images/train, images/test]\nval: images/val\n")
    assert len(read_task_dataset(file).splits["train"]) == 7


def test_system_files_and_unusual_names_preserve_digest(create_dataset, read_task_dataset):
    root = create_dataset(name="我的 data [1]")
    expected_digest = read_task_dataset(root).digest
    images, labels = root / "images/train", root / "labels/train"
    for system_file in ("._00000.jpg", "__MACOSX/00000.jpg", ".ipynb_checkpoints/00000.jpg", "Thumbs.db"):
        (images / system_file).parent.mkdir(exist_ok=True)
        (images / system_file).write_bytes(b"\0\5\26\7")
    (labels / "classes.txt").write_text("block\ndisc\n")
    (root / "._data.yaml").write_bytes(b"\0")
    (images / "loop").symlink_to(images)
    for old, image, label in (
        ("00000", "船 1.v2.JPG", "船 1.v2.txt"),
        ("00001", "img.jpg", "IMG.TXT"),
        ("00002", "caf\u00e9.jpeg", "cafe\u0301.txt"),
    ):
        (images / f"{old}.jpg").rename(images / image)
        (labels / f"{old}.txt").rename(labels / label)
    (root / "labels").rename(root / "Labels")
    dataset = read_task_dataset(root)
    assert (dataset.digest, dataset.warnings) == (expected_digest, ())


def test_exact_label_match_excludes_case_variant_image(create_dataset, read_task_dataset):
    root = create_dataset()
    (root / "images/train/00000.jpg").rename(root / "images/train/a.jpg")
    (root / "labels/train/00000.txt").rename(root / "labels/train/a.txt")
    (root / "images/train/00001.jpg").rename(root / "images/train/A.jpg")
    labelled = {
        sample.image.name: len(sample.classes) > 0 for sample in read_task_dataset(root).splits["train"]
    }
    assert labelled["a.jpg"]
    assert not labelled["A.jpg"]


def test_labels_are_found_in_image_directory(create_dataset, read_task_dataset):
    root = create_dataset()
    expected_digest = read_task_dataset(root).digest
    shutil.copytree(root / "labels", root / "images", dirs_exist_ok=True)
    shutil.rmtree(root / "labels")
    assert read_task_dataset(root).digest == expected_digest


@pytest.mark.parametrize("linked", ["images", "images/train", "images/train/00000.jpg"])
def test_symlinked_images_match_their_labels(create_dataset, read_task_dataset, tmp_path, linked):
    root = create_dataset()
    expected_digest = read_task_dataset(root).digest
    (root / linked).rename(tmp_path / "target")
    (root / linked).symlink_to(tmp_path / "target")
    assert read_task_dataset(root).digest == expected_digest


def test_unsupported_image_format_warns_about_image_and_label(create_dataset, read_task_dataset):
    root = create_dataset()
    (root / "images/train/00003.jpg").rename(root / "images/train/00003.gif")
    image, label = read_task_dataset(root).warnings
    assert image.endswith("00003.gif")
    assert label.endswith("00003.txt")


@pytest.mark.parametrize("split", ["train", "val"])
def test_empty_split_error_reports_label_directory(create_dataset, get_error_message, split):
    root = create_dataset()
    shutil.rmtree(root / "labels" / split)
    assert f"expected labels in {root}/labels/{split}" in get_error_message(root)


def test_unlabelled_test_split_is_skipped(create_dataset, read_task_dataset):
    root = create_dataset(test=2)
    assert list(read_task_dataset(root).splits) == ["train", "val", "test"]
    shutil.rmtree(root / "labels/test")
    dataset = read_task_dataset(root)
    assert list(dataset.splits) == ["train", "val"]
    assert "test split is skipped" in dataset.warnings[0]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("nothing.yaml", "does not exist"),
        ("set/images", "no YAML"),
        ("set.zip", "unpack"),
        ("set.ndjson", "convert_ndjson"),
        (".", "several"),
    ],
)
def test_invalid_source_is_rejected(create_dataset, get_error_message, tmp_path, source, cause):
    create_dataset(), create_dataset(name="other")
    (tmp_path / "set.zip").touch()
    (tmp_path / "set.ndjson").touch()
    assert cause in get_error_message(tmp_path / source)


def test_cvat_export_preserves_digest(create_dataset, read_task_dataset):
    root = create_dataset(test=2)
    expected_digest = read_task_dataset(root).digest
    for split, subset in (("train", "Train"), ("val", "Validation"), ("test", "Test")):
        lines = [f"data/images/{split}/{image.name}\n" for image in (root / "images" / split).iterdir()]
        (root / f"{subset}.txt").write_text("".join(lines))
    write_yaml(root, "Test: Test.txt\nTrain: Train.txt\nValidation: Validation.txt\npath: .\n")
    assert read_task_dataset(root).digest == expected_digest


@pytest.mark.parametrize(("directory", "suffix"), [("images", ".json"), ("labels", ".xml")])
def test_unconverted_annotations_are_reported(
    create_dataset, read_task_dataset, get_error_message, directory, suffix
):
    root = create_dataset(val=4)
    for label in sorted(root.glob("labels/val/*"), reverse=True):
        annotation_path = label.rename(root / directory / "val" / f"{label.stem}{suffix}")
        if label.stem == "00003":
            assert (
                f"Images labelled only in XML or JSON, treated as background: 1, first at {annotation_path}"
                in read_task_dataset(root).warnings
            )
    assert f"{annotation_path} is in another format" in get_error_message(root)


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("train: images/train\nvalid:\n  - images/val\n  - images/missing\n", 4, "images/missing"),
        ('train: images/train\nval: "images\\val"\n', 2, "double quotes"),
        ("train: images/train\nval: empty.txt\n", 2, "set/empty.txt"),
    ],
)
def test_invalid_split_error_reports_line(create_dataset, get_error_message, text, line, cause):
    root = create_dataset()
    (root / "empty.txt").touch()
    message = get_error_message(write_yaml(root, text))
    assert message.startswith(f"{root}/data.yaml:{line}: ")
    assert cause in message


@pytest.fixture(scope="module")
def shared_dataset(tmp_path_factory):
    root = tmp_path_factory.mktemp("layout")
    generate(root, train=4, val=2, imgsz=32)
    return root


def list_images_or_error(file):
    try:
        layout = DatasetLayout(*read_dataset_config(file), DatasetWarnings())
        return [pair.image for pair in layout.list_pairs("train")]
    except SlimError as error:
        return str(error)


SPELLINGS = ["./images/train/{}", "images\\train\\{}", ' "IMAGES/train/{}"', "images/val/../train/{}\n"]


@FAST_SETTINGS
@given(
    st.lists(st.tuples(st.integers(0, 3), st.sampled_from(SPELLINGS)), max_size=5),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_image_list_returns_exactly_listed_images(shared_dataset, lines, newline):
    text = newline.join(spelling.format(f"0000{number}.jpg") for number, spelling in lines)
    (shared_dataset / "list.txt").write_bytes(text.encode())
    expected = sorted(shared_dataset / f"images/train/0000{number}.jpg" for number, _ in lines)
    assert list_images_or_error(write_yaml(shared_dataset, "train: list.txt\nval: images/val\n")) == expected


PIECES = st.sampled_from(["images/", "train", "data/", "00001", ".jpg", "~", "#", " ", "\n", "\0", "x" * 300])
VALUES = st.sampled_from(
    ["images/train", "list.txt", "[]", "[[a]]", "{0: a}", "{a: 1}", "2", "-1", "no", "~x", ""]
)
KEYS = st.sampled_from(["path", "train", "val", "Train", "valid", "names", "nc", "kpt_shape", "channels"])


@FAST_SETTINGS
@given(st.dictionaries(KEYS, VALUES, max_size=3), st.lists(PIECES, max_size=6).map("".join))
def test_arbitrary_config_returns_images_or_error_with_location(shared_dataset, keys, image_list):
    values = {"train": "list.txt", "val": "images/val", "nc": 2} | keys
    (shared_dataset / "list.txt").write_text(image_list)
    (shared_dataset / "any.yaml").write_text("".join(f"{key}: {value}\n" for key, value in values.items()))
    result = list_images_or_error(shared_dataset / "any.yaml")
    if isinstance(result, str):
        assert re.fullmatch(r".*/(any\.yaml(:\d+)?|list\.txt:\d+): .*", result)
    else:
        assert all(image.is_file() for image in result)
