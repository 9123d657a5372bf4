import os
import shutil
import sys
import types

import numpy as np
import pytest
import torch
from ultralytics import YOLO
from ultralytics.nn.tasks import DetectionModel, RTDETRDetectionModel, WorldModel

import slimsweep
from slimcore.errors import SlimError
from slimcore.yolo import checkpoint
from slimcore.yolo.architecture import Architecture
from slimcore.yolo.validation import evaluate_accuracy


def test_stripped_float16_checkpoint_is_pruned_to_requested_ratio(build_stock_model, tmp_path):
    model = build_stock_model("yolov8n").model.half().requires_grad_(False)
    torch.save({"model": model, "ema": None, "train_args": {"imgsz": [96, 128]}}, tmp_path / "best.pt")
    report = slimsweep.prune(tmp_path / "best.pt", tmp_path / "p.pt", ratio=0.6, measure="channels")
    assert report.ratio_reached == pytest.approx(0.6, abs=0.005)
    assert checkpoint.load_checkpoint(tmp_path / "p.pt").imgsz == 128


def test_unfinished_run_loads_ema_model(build_stock_model, tmp_path):
    ema_model = build_stock_model("yolov8n").model
    torch.save({"model": None, "ema": ema_model, "epoch": 3}, tmp_path / "last.pt")
    assert checkpoint.compute_weights_digest(
        checkpoint.load_checkpoint(tmp_path / "last.pt").model
    ) == checkpoint.compute_weights_digest(ema_model)


@pytest.mark.parametrize("name", ["yolov5s.pt", "yolov3-tiny.pt", "it's mine.pt", "BEST.PT"])
def test_checkpoint_is_loaded_regardless_of_file_name(trained_checkpoint_path, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    shutil.copy(trained_checkpoint_path, name)
    assert checkpoint.load_checkpoint(type(tmp_path)(name)).model.names == {0: "0-block", 1: "1-disc"}
    assert os.listdir(tmp_path) == [name]  # noqa: PTH208


def save_legacy_yolov5(path, _, monkeypatch):
    for name in ("models", "models.yolo"):
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    sys.modules["models.yolo"].Model = type("Model", (torch.nn.Module,), {"__module__": "models.yolo"})
    torch.save({"model": sys.modules["models.yolo"].Model()}, path)
    monkeypatch.undo()


def save_with_nan(path, valid_path, _):
    loaded = checkpoint.load_checkpoint(valid_path)
    loaded.model.model[0].bn.weight.data[0] = float("nan")
    checkpoint.save_checkpoint(loaded, path)


@pytest.mark.parametrize(
    ("write", "reason"),
    [
        (
            lambda path, valid_path, _: torch.save(
                {"model": checkpoint.load_checkpoint(valid_path).model.fuse(False)}, path
            ),
            "is fused",
        ),
        (lambda path, valid_path, _: path.write_bytes(valid_path.read_bytes()[:20000]), "truncated"),
        (lambda path, *_: path.write_text("version https://git-lfs"), "not a checkpoint"),
        (
            lambda path, valid_path, _: torch.save(
                checkpoint.load_checkpoint(valid_path).model.state_dict(), path
            ),
            "no Ultralytics model",
        ),
        (lambda path, *_: torch.save([1, 2], path), "no Ultralytics model"),
        (
            lambda path, *_: torch.save({"model": WorldModel("yolov8n-worldv2.yaml", verbose=False)}, path),
            "head, which cannot be pruned",
        ),
        (
            lambda path, *_: torch.save({"model": RTDETRDetectionModel(verbose=False)}, path),
            "cannot be pruned",
        ),
        (save_legacy_yolov5, "old YOLOv5 repository"),
        (save_with_nan, "NaN"),
        (lambda *_: None, "is not a file"),
    ],
)
def test_unsupported_checkpoint_is_rejected_with_cause(
    trained_checkpoint_path, tmp_path, monkeypatch, write, reason
):
    write(tmp_path / "model.pt", trained_checkpoint_path, monkeypatch)
    with pytest.raises(SlimError, match=reason):
        checkpoint.load_checkpoint(tmp_path / "model.pt")


def test_export_is_rejected(tmp_path):
    (tmp_path / "best.onnx").touch()
    with pytest.raises(SlimError, match="Exports cannot be pruned"):
        checkpoint.load_checkpoint(tmp_path / "best.onnx")


def test_pickle_executes_code_only_if_trusted(trained_checkpoint_path, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(
        {"model": checkpoint.load_checkpoint(trained_checkpoint_path).model, "extra": Marker()},
        tmp_path / "model.pt",
    )
    with pytest.raises(SlimError, match=r"mkdir.*--trust-model"):
        checkpoint.load_checkpoint(tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()
    assert isinstance(checkpoint.load_checkpoint(tmp_path / "model.pt", trust=True).model, DetectionModel)
    assert (tmp_path / "ran").exists()


def test_architecture_executes_no_code(trained_model_and_dataset, tmp_path):
    config = "backbone: [[-1, 1, Conv, [16, 3, 2]]]\nhead: [[[0], 1, Detect, [nc]]]\n"
    (tmp_path / "a.yaml").write_text(f"{config}activation: open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(SlimError, match="activation"):
        Architecture.from_file(tmp_path / "a.yaml").build_model(trained_model_and_dataset[1], imgsz=64)
    assert not (tmp_path / "ran").exists()


def test_stock_training_rejects_pruned_checkpoint(trained_checkpoint_path, get_dataset_path, tmp_path):
    slimsweep.prune(trained_checkpoint_path, tmp_path / "p.pt")
    data = shutil.copytree(get_dataset_path("detect").parent, tmp_path / "data") / "data.yaml"
    with pytest.raises(KeyError, match="slimsweep finetune"):
        YOLO(tmp_path / "p.pt").train(data=str(data), epochs=1, project=tmp_path)


def test_float16_input_produces_smaller_file_with_reported_scores(
    trained_model_and_dataset, get_dataset_path, tmp_path, cpu
):
    original, dataset = trained_model_and_dataset
    stored = {"model": original.model.half(), "train_args": original.args}
    torch.save(stored | {"train_metrics": {"metrics/mAP50-95(B)": np.float64(0.5)}}, tmp_path / "best.pt")
    resized = checkpoint.load_checkpoint(tmp_path / "best.pt").with_input_size(96)
    assert (resized.recorded_score, resized.trained_imgsz) == (0.5, 64)
    slimsweep.prune(tmp_path / "best.pt", tmp_path / "pruned.pt", ratio=0.1)
    reported = slimsweep.finetune(
        tmp_path / "pruned.pt", get_dataset_path("detect"), tmp_path / "tuned.pt", epochs=1
    )
    for name in ("pruned.pt", "tuned.pt"):
        assert (tmp_path / name).stat().st_size < (tmp_path / "best.pt").stat().st_size
    assert (
        evaluate_accuracy(checkpoint.load_checkpoint(tmp_path / "tuned.pt"), dataset, "val", cpu, folds=True)
        == reported.val
    )


@pytest.mark.parametrize("is_float16", [True, False])
def test_saved_model_digest_matches_file(trained_model_and_dataset, tmp_path, is_float16):
    original = trained_model_and_dataset[0]
    original.model.save_as_float16 = is_float16
    original.model.model[0].bn.running_var[0] = 1e6  # Beyond the range of float16.
    original_digest = checkpoint.compute_weights_digest(original.model)
    checkpoint.save_checkpoint(original, tmp_path / "model.pt")
    digest = checkpoint.compute_weights_digest(checkpoint.load_checkpoint(tmp_path / "model.pt").model)
    assert digest == checkpoint.compute_weights_digest(original.model)
    assert (digest != original_digest) == is_float16
