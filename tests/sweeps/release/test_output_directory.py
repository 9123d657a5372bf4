"""Replacement of files in a release directory, starting from the stored format-1 release."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

from slimcore.errors import SlimError
from slimcore.files import compute_sha256
from sweeps.release.output_directory import ReleaseDirectory, lock_directory, read_manifest
from tracking.storage.sweep_directory import SweepDirectory

DEFAULT_FILE_NAMES = {"model.pt", "model.onnx", "release.json", "MODEL_CARD.md"}
NCNN_DIRECTORY = "model_fp16_ncnn_model"


@pytest.fixture(scope="module")
def extracted_archive(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format-1")
    with tarfile.open(Path(__file__).parents[2] / "stored/format-1.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture
def output_directory(extracted_archive, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(extracted_archive / "sweep", "sweep", ignore=shutil.ignore_patterns("stages", "ml*"))
    Path("staging", NCNN_DIRECTORY).mkdir(parents=True)
    for name in (*DEFAULT_FILE_NAMES, f"{NCNN_DIRECTORY}/model.ncnn.bin"):
        Path("staging", name).write_text("new")
    return shutil.copytree(extracted_archive / "release", tmp_path / "release")


def open_directory(output_directory, *extra_names):
    names = ["model.pt", "model.onnx", *extra_names]
    return ReleaseDirectory(
        output_directory, names, True, read_manifest(output_directory), SweepDirectory("sweep")
    )


def read_tree_contents(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def assert_install_fails(output_directory, message, *extra_names):
    snapshot = read_tree_contents(output_directory.parent)
    with pytest.raises(SlimError, match=message):
        open_directory(output_directory, *extra_names).install_release_files(Path("staging"))
    assert read_tree_contents(output_directory.parent) == snapshot


def update_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize("extra_names", [(), (NCNN_DIRECTORY,)])
def test_install_replaces_unmodified_release_completely(output_directory, extra_names):
    open_directory(output_directory, *extra_names).install_release_files(Path("staging"))
    assert {path.name for path in output_directory.iterdir()} == {*DEFAULT_FILE_NAMES, *extra_names}
    assert set(read_tree_contents(output_directory).values()) - {False} == {b"new"}


@pytest.mark.parametrize("name", ["model.pt", "model.onnx", "MODEL_CARD.md", f"{NCNN_DIRECTORY}/notes.txt"])
def test_install_rejects_modified_or_added_file(output_directory, name):
    (output_directory / name).write_text("user content")
    assert_install_fails(output_directory, f"{name} .* never replaced", NCNN_DIRECTORY)


def test_install_rejects_edited_model_card(output_directory):
    card = output_directory / "MODEL_CARD.md"
    update_json(output_directory / "release.json", card_sha256=compute_sha256(card))
    assert card in open_directory(output_directory).check_output_directory()
    card.write_text(card.read_text() + "Approved.")
    assert_install_fails(output_directory, "MODEL_CARD.md was modified")


def test_install_preserves_modified_files_without_name_conflict(output_directory):
    for name in ("notes.txt", "metadata.yaml"):
        (output_directory / NCNN_DIRECTORY / name).write_text("user content")
    open_directory(output_directory).install_release_files(Path("staging"))
    assert {path.name for path in (output_directory / NCNN_DIRECTORY).iterdir()} == {
        "notes.txt",
        "metadata.yaml",
    }


@pytest.mark.parametrize("name", ["model.pt", NCNN_DIRECTORY, "release.json"])
def test_install_rejects_symlink(output_directory, name):
    (output_directory / name).symlink_to(
        (output_directory / name).rename(output_directory.with_name("moved"))
    )
    assert_install_fails(output_directory, "never replaced", NCNN_DIRECTORY)


@pytest.mark.parametrize("manifest", [b'{"artifacts": [{"name": "weights"}]}', b"[]", b"", b"\xff"])
def test_install_rejects_foreign_manifest(output_directory, manifest):
    shutil.rmtree(output_directory)
    (output_directory / "weights").mkdir(parents=True)
    (output_directory / "release.json").write_bytes(manifest)
    assert_install_fails(output_directory, "release.json is damaged or was not written by slimsweep")


def test_install_ignores_manifest_paths_outside_directory(output_directory):
    outside_file = output_directory.with_name("outside.txt")
    outside_file.write_text("user content")
    artifacts = json.loads((output_directory / "release.json").read_text())["artifacts"]
    update_json(
        output_directory / "release.json", card_sha256=compute_sha256(output_directory / "MODEL_CARD.md")
    )
    for name in ("..", "../outside.txt", str(outside_file)):
        digests = dict.fromkeys(("../outside.txt", str(outside_file)), compute_sha256(outside_file))
        artifacts.append({"name": name, "format": "pt", "bytes": 4, "sha256": digests})
    update_json(output_directory / "release.json", artifacts=artifacts)
    open_directory(output_directory).install_release_files(Path("staging"))
    assert outside_file.read_text() == "user content"


@pytest.mark.parametrize("sweep", ["sweep", "sibling", "runs/later"])
@pytest.mark.parametrize("alias", ["path", "symlink", "hardlink", "moved"])
def test_install_rejects_artifact_that_became_base_model(output_directory, sweep, alias):
    model = output_directory / "model.pt"
    Path("symlink").symlink_to(model)
    Path("hardlink").hardlink_to(model)
    if sweep != "sweep":
        shutil.copytree("sweep", sweep)
    fields = {"model": str(model if alias == "path" else output_directory.with_name(alias))}
    if alias == "moved":
        fields["model_digest"] = compute_sha256(model)
    update_json(Path(sweep, "sweep.json"), **fields)
    assert_install_fails(output_directory, f"model.pt is the base model of the sweep in .*/{sweep},")


def test_install_rejects_artifact_that_became_reference(output_directory):
    [record] = Path("sweep/trials").glob("ref-*.json")
    trial_id = f"ref-{compute_sha256(output_directory / 'model.pt')[:6]}"
    update_json(record, id=trial_id)
    record.rename(record.with_stem(trial_id))
    assert_install_fails(output_directory, "model.pt is a reference")


def test_released_base_model_copy_is_replaceable_while_original_exists(output_directory):
    original = shutil.copy(output_directory / "model.pt", output_directory.with_name("best.pt"))
    update_json(Path("sweep/sweep.json"), model=str(original), model_digest=compute_sha256(original))
    update_json(
        output_directory / "release.json",
        row=read_manifest(output_directory).row.model_dump() | {"trial": "base"},
    )
    assert output_directory / "model.pt" in open_directory(output_directory).check_output_directory()
    original.unlink()
    assert_install_fails(output_directory, "is the base model")


def test_failed_install_restores_previous_release(output_directory):
    Path("staging/MODEL_CARD.md").unlink()
    assert_install_fails(output_directory, "Cannot write to")


def test_install_rejects_release_written_concurrently(output_directory):
    directory = open_directory(output_directory)
    update_json(output_directory / "release.json", why="Released from another machine.")
    with pytest.raises(SlimError, match="Another release was written"):
        directory.install_release_files(Path("staging"))


@pytest.mark.parametrize(
    "path", ["sweep/trials", "sweep/stages/new", "release/model.pt", "release/model.pt/a"]
)
def test_lock_directory_rejects_unusable_path(output_directory, path):
    with pytest.raises(SlimError, match="--out"), lock_directory(Path(path).resolve()):
        pass
