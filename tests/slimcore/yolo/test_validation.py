import dataclasses
import itertools
import shutil
import types

import numpy as np
import onnx
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from ultralytics.utils import nms

import slimsweep
from slimcore import api
from slimcore.errors import SlimError
from slimcore.results import AccuracyMetrics
from slimcore.yolo import validation
from slimcore.yolo.export import count_gflops, export_onnx
from slimcore.yolo.validation import evaluate_accuracy


def test_map_is_the_same_when_nms_runs_out_of_time(trained_model_and_dataset, cpu, monkeypatch):
    unhurried = evaluate_accuracy(*trained_model_and_dataset, "val", cpu)
    monkeypatch.setattr(nms, "time", types.SimpleNamespace(time=itertools.count(step=1000).__next__))
    assert evaluate_accuracy(*trained_model_and_dataset, "val", cpu) == unhurried


def test_an_image_with_400_objects_is_not_capped_at_300(trained_model_and_dataset, cpu, monkeypatch):
    start, dataset = trained_model_and_dataset
    centres = (np.stack(np.meshgrid(range(20), range(20)), -1).reshape(-1, 2) + 0.5) / 20
    boxes = np.hstack([centres, np.full((400, 2), 0.04)]).astype(np.float32)
    crowded = dataclasses.replace(
        dataset.splits["val"][0], classes=np.zeros(400, np.float32), boxes=boxes, polygons=[]
    )
    perfect = torch.cat([torch.from_numpy(boxes).T * 64, torch.ones(1, 400), torch.zeros(1, 400)])[None]
    oracle = validation.fuse_model(start.model)
    oracle.forward = lambda _: (perfect.clone(), None)
    monkeypatch.setattr(validation, "fuse_model", lambda _: oracle)
    assert (
        evaluate_accuracy(start, dataclasses.replace(dataset, splits={"val": [crowded]}), "val", cpu).map50
        > 0.99
    )


def test_flops_are_twice_the_multiply_adds_at_inference(build_stock_model):
    deployed = validation.fuse_model(build_stock_model("yolo26n-seg").model)
    with FlopCounterMode(display=False) as counter:
        deployed(torch.zeros(1, 3, 96, 96))
    convolutions = counter.get_flop_counts()["Global"][torch.ops.aten.convolution]
    assert count_gflops(build_stock_model("yolo26n-seg").model, 96) == pytest.approx(convolutions / 1e9)


def test_subnormal_weights_are_zeroed_on_export(trained_model_and_dataset, tmp_path):
    model = trained_model_and_dataset[0].model
    model.model[1].bn.weight.data[:8] = 1e-39
    export_onnx(model, tmp_path / "m.onnx", 64)
    weights = np.concatenate(
        [onnx.numpy_helper.to_array(t).ravel() for t in onnx.load(tmp_path / "m.onnx").graph.initializer]
    )
    assert np.abs(weights[weights != 0]).min() > 1e-15
    assert model.model[1].bn.weight[0] != 0


def test_training_and_scoring_leave_the_dataset_byte_identical(
    trained_checkpoint_path, get_dataset_path, tmp_path
):
    root = shutil.copytree(get_dataset_path("detect").parent, tmp_path / "data")
    for image in [*sorted((root / "images/train").iterdir())[:8], next((root / "images/val").iterdir())]:
        image.with_suffix(".npy").write_text("not an array")

    def read_tree_contents():
        return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}

    before = read_tree_contents()
    slimsweep.finetune(trained_checkpoint_path, root / "data.yaml", tmp_path / "f.pt", epochs=1)
    assert read_tree_contents() == before


def test_an_image_that_goes_missing_is_named(trained_checkpoint_path, get_dataset_path, tmp_path, cpu):
    root = shutil.copytree(get_dataset_path("detect").parent, tmp_path / "data")
    start, dataset = api.load_model_and_dataset(
        trained_checkpoint_path, root / "data.yaml", imgsz=160, trust_model=False
    )
    # No other test has decoded these images at this size.
    dataset.splits["val"][3].image.unlink()
    with pytest.raises(SlimError, match=dataset.splits["val"][3].image.name):
        evaluate_accuracy(start, dataset, "val", cpu)


def test_the_noise_of_a_drop_is_nothing_for_equal_models_and_a_mean_s_standard_error(
    trained_model_and_dataset, cpu
):
    scores = evaluate_accuracy(*trained_model_and_dataset, "val", cpu, folds=True)
    assert np.mean(scores.folds) == pytest.approx(scores.map50_95, abs=0.01)
    assert len(set(scores.folds)) > 10
    assert scores.compute_difference_standard_error(scores) == 0
    sample = np.random.default_rng(0).random(20)
    left_out = AccuracyMetrics(map50=0, map50_95=0, folds=(sample.sum() - sample) / 19)
    constant = AccuracyMetrics(map50=0, map50_95=0, folds=[0.5] * 20)
    assert left_out.compute_difference_standard_error(constant) == pytest.approx(sample.std(ddof=1) / 20**0.5)
