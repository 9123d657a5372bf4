"""Compatibility of pruned checkpoints with a process that can import only Ultralytics."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import yaml
from ultralytics import YOLO

import slimsweep
from slimcore import api
from slimcore.config.stage_settings import PruneSettings
from slimcore.pruning.pruner import prune_model
from slimcore.pruning.transforms.level_removal import remove_deepest_stage, remove_detection_heads
from slimcore.yolo import checkpoint, topology
from slimcore.yolo.export import export_onnx
from slimcore.yolo.validation import evaluate_accuracy
from tests.conftest import SMALL_MODEL

MODELS = [
    *("yolov3-tiny", "yolov5n", "yolov5n-p6", "yolov6n", "yolov9t", "yolov9c-seg", "yolov10n"),
    *(
        f"yolo{version}n{suffix}"
        for version in ("v8", 11, 12, 26)
        for suffix in ("", "-obb", "-seg", "-pose", "-cls")
    ),
    *("yolov8n-ghost-p2", "yolov8n-pose-p6", "yolo26n-p2"),
]
STOCK_ULTRALYTICS_SCRIPT = """
import json, sys, numpy
sys.modules.update(dict.fromkeys(["slimsweep", "slimcore", "sweeps", "tracking"]))
from ultralytics import YOLO
results = {}
for path, data in json.loads(sys.argv[1]):
    model = YOLO(path)
    metrics = model.val(data=data, rect=False, plots=False, project=path + ".val")
    model.predict(numpy.zeros((48, 80, 3), "uint8"))
    results[path] = {"task": model.task, "names": model.names, "onnx": YOLO(path).export(format="onnx")}
    results[path]["metrics"] = metrics.results_dict
json.dump(results, open(sys.argv[2], "w"), default=float)
"""


@pytest.fixture(scope="module")
def stock_results(build_stock_model, get_dataset_path, tmp_path_factory):
    """Prune each model's channels and blocks, and every second model's deepest level and stage."""
    directory, jobs, requirements = tmp_path_factory.mktemp("stock"), {}, {}
    for index, name in enumerate(MODELS):
        original = build_stock_model(name)
        requirements[name] = original.dataset_requirements
        strides = topology.get_level_strides(original.model)
        if strides and index % 2:
            remove_detection_heads(
                original.model, tuple(f"P{stride.bit_length() - 1}" for stride in strides[:-1])
            )
            remove_deepest_stage(original.model, torch.rand(1, 3, 128, 128))
        checkpoint.save_checkpoint(
            prune_model(original, PruneSettings(mode="combined", align=4))[0],
            directory / f"pruned-{index}.pt",
        )
        source = get_dataset_path(original.task)
        # Stock writes a cache into the dataset.
        dataset_copy = shutil.copytree(
            source if source.is_dir() else source.parent, directory / original.task, dirs_exist_ok=True
        )
        jobs[name] = (
            str(directory / f"pruned-{index}.pt"),
            str(dataset_copy if source.is_dir() else dataset_copy / source.name),
        )
    arguments = [json.dumps(list(jobs.values())), directory / "results.json"]
    subprocess.run([sys.executable, "-c", STOCK_ULTRALYTICS_SCRIPT, *arguments], check=True, cwd=directory)
    results = json.loads((directory / "results.json").read_text())
    return {
        name: results[path] | {"path": directory / path, "requirements": requirements[name]}
        for name, (path, _) in jobs.items()
    }


def read_onnx_interface(path):
    graph = onnx.load(path)
    shapes = {
        x.name: [d.dim_value for d in x.type.tensor_type.shape.dim]
        for x in (*graph.graph.input, *graph.graph.output)
    }
    metadata = {entry.key: entry.value for entry in graph.metadata_props if entry.key != "date"}
    return shapes, {
        key: value if key not in {"description", "args"} else "" for key, value in metadata.items()
    }


@pytest.mark.parametrize("name", MODELS)
def test_stock_loads_pruned_checkpoint_and_both_exports_match_it(stock_results, name, tmp_path):
    stock_result = stock_results[name]
    assert (stock_result["task"], list(stock_result["names"].values())) == (
        stock_result["requirements"].task,
        ["0-block", "1-disc"],
    )
    assert "fitness" in stock_result["metrics"]
    pruned = checkpoint.load_checkpoint(stock_result["path"])
    assert pruned.dataset_requirements == stock_result["requirements"]
    export_onnx(pruned.model, tmp_path / "slimsweep.onnx", 64)
    assert read_onnx_interface(tmp_path / "slimsweep.onnx") == read_onnx_interface(stock_result["onnx"])

    image = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    expected = pruned.model(image)[0]
    for file in (tmp_path / "slimsweep.onnx", stock_result["onnx"]):
        actual = onnxruntime.InferenceSession(file).run(None, {"images": image.numpy()})
        for actual_result, expected_result in zip(
            actual, expected if isinstance(expected, tuple) else [expected], strict=True
        ):
            # Each row has its own scale: pixels, scores or an angle.
            scale = np.abs(actual_result).max(-1, keepdims=True)
            assert (np.abs(actual_result - expected_result.detach().numpy()) <= 1e-3 * scale + 1e-5).all()
    assert len(YOLO(tmp_path / "slimsweep.onnx").predict(np.zeros((48, 80, 3), np.uint8))) == 1


@pytest.mark.parametrize(
    ("head", "task", "key"),
    [
        ([[9, 6], 1, "Detect", ["nc"]], "detect", "metrics/mAP50-95(B)"),
        ([[9, 6], 1, "OBB", ["nc", 1]], "obb", "metrics/mAP50-95(B)"),
        ([[9, 6], 1, "Segment", ["nc", 32, 32]], "segment", "metrics/mAP50-95(M)"),
        ([[9, 6], 1, "Pose", ["nc", "kpt_shape"]], "pose", "metrics/mAP50-95(P)"),
        ([9, 1, "Classify", ["nc"]], "classify", "metrics/accuracy_top1"),
    ],
    ids=["detect", "obb", "segment", "pose", "classify"],
)
def test_task_metric_matches_stock_validation(get_dataset_path, tmp_path, head, task, key):
    """The metric depends only on the head, so the rest is the small model, which trains fastest."""
    architecture = yaml.safe_load(SMALL_MODEL.read_text())
    architecture["head"][-1] = head
    if task == "pose":
        architecture["kpt_shape"] = [3, 3]
    (tmp_path / "net.yaml").write_text(yaml.safe_dump(architecture))
    source = get_dataset_path(task)
    settings = {"imgsz": 64, "epochs": 6, "batch": 8, "lr": 0.005, "device": "cpu"}
    actual_result = slimsweep.finetune(tmp_path / "net.yaml", source, tmp_path / "m.pt", **settings)
    dataset_copy = shutil.copytree(source if source.is_dir() else source.parent, tmp_path / "data")
    data = str(dataset_copy if source.is_dir() else dataset_copy / source.name)
    expected_result = YOLO(tmp_path / "m.pt").val(
        data=data, rect=False, plots=False, project=tmp_path, device="cpu"
    )
    assert actual_result.val.map50_95 > 0.03
    assert actual_result.val.map50_95 == pytest.approx(expected_result.results_dict[key], abs=1e-3)


@pytest.mark.parametrize(
    ("model", "data", "key"),
    [
        ("ships-yolov8n-obb", "ships", "metrics/mAP50-95(B)"),
        ("thermal-yolo11n", "thermal", "metrics/mAP50-95(B)"),
        ("nuclei-yolov8n-seg", "nuclei", "metrics/mAP50-95(M)"),
    ],
)
def test_real_model_scores_match_stock_validation(fixtures_directory, cpu, tmp_path, model, data, key):
    model_path = fixtures_directory / f"models/{model}.pt"
    # Stock validation writes a label cache into the dataset.
    data_path = shutil.copytree(fixtures_directory / "data" / data, tmp_path / data) / "data.yaml"
    inputs = api.load_model_and_dataset(model_path, data_path, imgsz=None, trust_model=False)
    actual = evaluate_accuracy(*inputs, "val", cpu).map50_95
    metrics = YOLO(model_path).val(
        data=str(data_path), rect=False, plots=False, project=tmp_path, device="cpu"
    )
    assert actual > 0.1
    assert actual == pytest.approx(metrics.results_dict[key], abs=1e-3)
