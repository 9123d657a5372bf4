"""No command replaces an input or a file that it did not write, or writes into a dataset."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import slimsweep
from slimcore.data.dataset import DatasetRequirements
from slimcore.data.reader import read_dataset
from slimcore.data.synthetic import generate
from slimcore.data.write_protection import require_outside_dataset
from slimcore.errors import SlimError
from slimcore.outputs import CheckpointOutput
from sweeps.config.schema import SweepSettings
from sweeps.planning.output_directory import _require_outside_remote_dataset, check_sweep_directory
from tracking.storage.sweep_directory import SweepDirectory

FAST_PRUNE_SETTINGS = {"criterion": "gamma", "measure": "flops"}


def snapshot_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.fixture
def data(tmp_path):
    return generate(tmp_path / "dataset", train=4, val=2)


@pytest.fixture
def model(trained_checkpoint_path, tmp_path):
    return Path(shutil.copy(trained_checkpoint_path, tmp_path / "model.pt"))


@pytest.mark.parametrize("role", ["model", "teacher"])
@pytest.mark.parametrize("alias", ["relative", "symlink", "hardlink", "directory symlink", "input symlink"])
def test_finetune_never_replaces_an_input(
    role, alias, model, trained_checkpoint_path, data, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("symlink.pt").symlink_to(model)
    Path("hardlink.pt").hardlink_to(model)
    Path("link").symlink_to(data.parent)
    source, out = {
        "relative": (model, "model.pt"),
        "symlink": (model, "symlink.pt"),
        "hardlink": (model, "hardlink.pt"),
        "directory symlink": (model, "link/../model.pt"),
        "input symlink": ("symlink.pt", model),
    }[alias]
    inputs, before = {"model": trained_checkpoint_path, role: source}, snapshot_tree(tmp_path)
    with pytest.raises(SlimError, match=f"is the input {role}"):
        slimsweep.finetune(data=data, out=out, overwrite=True, **inputs)
    assert snapshot_tree(tmp_path) == before


def test_overwrite_replaces_a_previous_output(model, tmp_path):
    out = shutil.copy(model, tmp_path / f"{'x' * 250}.pt")
    with pytest.raises(SlimError, match="add --overwrite"):
        slimsweep.prune(model, out)
    for _ in range(2):
        slimsweep.prune(model, out, overwrite=True, **FAST_PRUNE_SETTINGS)
    assert out.read_bytes() != model.read_bytes()


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("file_type", ["text", "state dict", "saved by Ultralytics", "dangling symlink"])
def test_stage_command_never_replaces_a_foreign_file(file_type, overwrite, model, tmp_path):
    from ultralytics import YOLO

    out = tmp_path / "other.pt"
    if file_type == "text":
        out.write_text("user data")
    elif file_type == "state dict":
        torch.save({"model": {"weight": torch.zeros(1)}}, out)
    elif file_type == "saved by Ultralytics":
        YOLO(model).save(out)
    else:
        out.symlink_to("unmounted.pt")
    before = snapshot_tree(tmp_path)
    with pytest.raises(SlimError, match="not written by slimsweep") as raised:
        slimsweep.prune(model, out, overwrite=overwrite)
    assert "--overwrite" not in str(raised.value)
    assert snapshot_tree(tmp_path) == before


@pytest.mark.parametrize(
    ("marker", "out", "message"),
    [
        ("sweep/sweep.json", "sweep/stages/finetune-0/0/model.pt", "manages stages/"),
        ("release/release.json", "release/model.pt", "part of a release"),
    ],
)
def test_stage_command_never_replaces_another_commands_checkpoint(marker, out, message, model, tmp_path):
    (tmp_path / out).parent.mkdir(parents=True)
    (tmp_path / marker).write_text("{}")
    shutil.copy(model, tmp_path / out)
    with pytest.raises(SlimError, match=message):
        slimsweep.prune(model, tmp_path / out, overwrite=True)


@pytest.mark.parametrize("out", ["model.pt/a.pt", f"{'x' * 300}.pt", "dangling/a.pt", "s3://bucket/a.pt"])
def test_unwritable_output_is_reported_before_the_model_is_read(out, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("dangling").symlink_to("unmounted")
    with pytest.raises(SlimError, match="--out"):
        slimsweep.prune("missing.pt", out)


def test_save_keeps_a_concurrently_created_file_and_the_result(trained_model_and_dataset, tmp_path):
    output = CheckpointOutput.from_arguments(tmp_path / "a.pt", overwrite=True)
    output.path.write_text("user data")
    with pytest.raises(SlimError, match="The result is in") as raised:
        output.save(trained_model_and_dataset[0])
    [alternative] = tmp_path.glob("a-*.pt")
    assert str(alternative) in str(raised.value)
    assert output.path.read_text() == "user data"


@pytest.mark.parametrize("command", ["sparsify", "prune", "finetune"])
def test_stage_command_does_not_write_into_the_dataset(command, model, data):
    with pytest.raises(SlimError, match="part of the dataset"):
        getattr(slimsweep, command)(model=model, data=data, out=data.parent / "images/train/a.pt")


@pytest.mark.parametrize("layout", ["directories", "list", "linked images", "classify"])
def test_project_directory_is_writable_outside_its_splits(layout, tmp_path, monkeypatch):
    root, task = tmp_path / "images/project", "classify" if layout == "classify" else "detect"
    source = generate(root, task=task, train=4, val=2)
    protected = ["train/0-block", "train/new", "val"]
    if layout != "classify":
        protected = ["images", "images/train/new", "labels/val", "labels/new"]
    if layout == "list":
        (root / "train.txt").write_text("images/train/00000.jpg\n")
        source.write_text(source.read_text().replace("images/train", "train.txt"))
    if layout == "linked images":
        (root / "images").symlink_to((root / "images").rename(tmp_path / "pool"))
        protected.append("../../pool/train")
    for directory in (".", "output"):
        with pytest.raises(SlimError, match="part of the dataset"):
            require_outside_dataset(root / directory, source, task)
    require_outside_dataset(root / "runs/best", source, task)
    require_outside_dataset(root / "output", source, task, [root / "best.pt"])
    monkeypatch.chdir(root)
    require_outside_dataset(Path("output"), source, task)
    for directory in protected:
        with pytest.raises(SlimError, match="part of the dataset"):
            require_outside_dataset(Path(directory), source, task)


def test_directory_with_only_the_dataset_yaml_is_writable(data, tmp_path):
    splits = {split: str(data.parent / "images" / split) for split in ("train", "val")}
    source = tmp_path / "configs/data.yaml"
    source.parent.mkdir()
    source.write_text(json.dumps(splits | {"names": ["a", "b"]}))
    require_outside_dataset(source.parent / "output", source, "detect")
    with pytest.raises(SlimError, match="part of the dataset"):
        require_outside_dataset(data.parent / "labels/val", source, "detect")


@pytest.mark.parametrize("out", ["dataset", "dataset/sweep", "dataset/labels/train", "link"])
def test_run_does_not_write_into_the_dataset(out, model, data, tmp_path):
    (tmp_path / "link").symlink_to(data.parent)
    before = snapshot_tree(tmp_path)
    with pytest.raises(SlimError, match=r"dataset.* Choose"):
        slimsweep.run(model=model, data=data, out=tmp_path / out)
    assert snapshot_tree(tmp_path) == before


@pytest.mark.parametrize(
    ("out", "overrides", "message"),
    [
        ("runs/best", {}, None),
        (".", {}, "is the dataset's directory"),
        ("runs/best", {"references": ["{root}/runs/best/stages/a/model.pt"]}, "stage store"),
        ("runs/best", {"tracking": {"uri": "sqlite:///{root}/images/mlflow.db"}}, "part of the dataset"),
        ("runs/other/stages/new", {}, "manages stages/"),
        ("runs/linked", {}, "has a report.html"),
    ],
)
def test_check_sweep_directory_in_a_project_directory(out, overrides, message, data, monkeypatch):
    monkeypatch.chdir(data.parent)
    for name in ("other", "linked"):
        Path("runs", name).mkdir(parents=True)
    Path("runs/other/sweep.json").write_text("{}")
    Path("runs/linked/report.html").symlink_to("unmounted.html")
    overrides = json.loads(json.dumps(overrides).replace("{root}", str(data.parent)))
    settings = SweepSettings.parse({"model": "best.pt", "data": str(data)} | overrides)
    arguments = SweepDirectory(out), settings, read_dataset(data, DatasetRequirements(task="detect"))
    if message:
        with pytest.raises(SlimError, match=message):
            check_sweep_directory(*arguments)
    else:
        check_sweep_directory(*arguments)
        assert not Path(out).exists()


def test_sweep_on_s3_is_not_written_into_its_dataset(data):
    dataset, url = read_dataset(data, DatasetRequirements(task="detect")), "s3://bucket/ships/data.yaml"
    for prefix in ("ships/sweeps/first", "ships-sweep"):
        _require_outside_remote_dataset(f"s3://bucket/{prefix}", url, dataset)
    for prefix in ("ships", "ships/images/sweep"):
        with pytest.raises(SlimError, match=f"s3://bucket/{prefix} is part of the dataset {url}"):
            _require_outside_remote_dataset(f"s3://bucket/{prefix}", url, dataset)


@pytest.mark.parametrize("name", ["shapes/images/train/00000.jpg", "report.html"])
def test_demo_keeps_foreign_files(name, tmp_path):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("user data")
    before = snapshot_tree(tmp_path)
    with pytest.raises(SlimError, match="Choose another --out"):
        slimsweep.demo(tmp_path)
    assert snapshot_tree(tmp_path) == before
