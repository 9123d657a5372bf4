"""`release` of a single checkpoint, with `--base` and `--data`."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import slimsweep
from slimcore.errors import LimitError, SlimError
from slimcore.yolo.checkpoint import save_checkpoint
from slimsweep.cli import app
from tests.sweeps.release.helpers import DEFAULT_FILE_NAMES, read_directory_contents


@pytest.fixture(scope="module")
def pruned_path(trained_checkpoint_path, tmp_path_factory):
    """A model that was pruned and not fine-tuned, so it has lost most of its accuracy."""
    path = tmp_path_factory.mktemp("pruned") / "small ships.pt"
    slimsweep.prune(trained_checkpoint_path, path, ratio=0.6, criterion="gamma")
    return path


@pytest.fixture
def inputs(trained_checkpoint_path, get_dataset_path, empty_database, tmp_path, monkeypatch):
    monkeypatch.setattr("slimcore.latency.client.BENCHMARK_DURATION_S", 0.05)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{shutil.copy(empty_database, tmp_path)}")
    return {"base": trained_checkpoint_path, "data": get_dataset_path("detect")}


def test_checkpoint_is_checked_against_default_limit(pruned_path, inputs, output_directory):
    with pytest.raises(LimitError, match=r"small ships\.pt has a drop of .* over --max-map-drop 0\.01"):
        slimsweep.release(pruned_path, output_directory, **inputs)
    assert not output_directory.exists()


def test_checkpoint_is_measured_registered_and_never_replaced(
    pruned_path, inputs, expected_results, output_directory, tmp_path, monkeypatch
):
    released = slimsweep.release(pruned_path, output_directory, max_map_drop=1, **inputs)
    files = read_directory_contents(output_directory)
    assert (set(files), files["model.pt"]) == (DEFAULT_FILE_NAMES, pruned_path.read_bytes())
    assert (released.name, released.version) == ("small-ships", 1)
    assert released.row.map50_95 + released.row.map_drop == pytest.approx(expected_results["score"], abs=1e-3)
    assert released.artifacts[1].map50_95 == pytest.approx(released.row.map50_95, abs=1e-3)
    assert released.row.latency_ms > 0

    with pytest.raises(SlimError, match=r"model\.pt is the checkpoint to release"):
        slimsweep.release(output_directory / "model.pt", output_directory, overwrite=True, **inputs)
    assert read_directory_contents(output_directory) == files

    card = files["MODEL_CARD.md"].decode()
    assert "sweep" not in re.sub(r"slimsweep|/\S+", "", card)
    [command] = re.findall("    slimsweep (.*)", card)
    monkeypatch.chdir(tmp_path)
    app([*shlex.split(command), "--overwrite"], standalone_mode=False)
    assert Path("release/model.pt").read_bytes() == files["model.pt"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"base": None}, "--base and --data are required"),
        ({"data": None}, "--base and --data are required"),
        ({"base": "missing.pt"}, r"missing\.pt is not a file"),
        ({"trial": "t001"}, "--trial selects a model of a sweep"),
        ({"unmeasured": True}, "Remove --unmeasured"),
        ({"finetune_epochs": 1}, "slimsweep finetune"),
        ({"target": "pi"}, "must be a runtime"),
        ({"min_recall": {"whale": 0.5}}, "no objects in val"),
        ({"tracking_uri": "./mlruns"}, "is a file store"),
    ],
)
def test_invalid_options_are_rejected_before_evaluation(
    pruned_path, inputs, output_directory, options, message
):
    messages = []
    with pytest.raises(SlimError, match=message):
        slimsweep.release(pruned_path, output_directory, announce=messages.append, **inputs | options)
    assert (messages, output_directory.exists()) == ([], False)


def test_base_model_and_other_task_are_rejected(inputs, build_stock_model, output_directory, tmp_path):
    with pytest.raises(LimitError, match="add --allow-base"):
        slimsweep.release(shutil.copy(inputs["base"], tmp_path / "copy.pt"), output_directory, **inputs)
    save_checkpoint(build_stock_model("yolov8n-obb"), tmp_path / "obb.pt")
    with pytest.raises(SlimError, match=r"cannot be compared with --base.*Its task is obb"):
        slimsweep.release(tmp_path / "obb.pt", output_directory, **inputs)


def test_base_option_is_rejected_for_sweep(completed_sweep, output_directory):
    with pytest.raises(SlimError, match="--base applies only to a single checkpoint"):
        slimsweep.release(completed_sweep.root.path, output_directory, base="best.pt")
