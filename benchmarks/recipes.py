"""The jobs that the model benchmarks share. A job's model is `model.pt` in its directory."""

import shutil
from pathlib import Path
from typing import Any

from jobs import Result

import slimsweep
from slimcore import api, stages
from slimcore.config.base import parse_settings_groups
from slimcore.config.stage_settings import FinetuneSettings, PruneSettings, SparseSettings, TrainSettings
from slimcore.export.converted_accuracy import evaluate_conversion
from slimcore.export.float_layers import mark_float_layers
from slimcore.hardware import Hardware
from slimcore.image_size import ImageSize
from slimcore.latency.client import TargetClient
from slimcore.latency.layer_model import measure_layer_latency_model
from slimcore.latency.target import Target
from slimcore.pruning.level_analysis import find_removable_levels
from slimcore.pruning.pruner import PruningContext, prune_model
from slimcore.results import ConvertedEvaluation, EvaluationResult, LayerLatencyModel
from slimcore.yolo import checkpoint
from slimcore.yolo.export import compute_model_size, export_onnx

SPARSE_EPOCH_FRACTION = 0.15
"""The fraction of a pipeline's total epochs that sparse training uses."""
STOCK_FINETUNE_SETTINGS = {"optimizer": "adamw", "lr": 0.002, "augment": 1, "echo": 1}
"""Fine-tuning as Ultralytics does it on a small dataset, with the checkpoint's own augmentation."""


def get_weights_path(result: Result) -> Path:
    return Path(result["directory"], "model.pt")


def get_onnx_path(result: Result) -> Path:
    return Path(result["directory"], "model.onnx")


def export_stock_model(directory: Path, model: Path, data: Path | None = None) -> Result:
    """Export `model` with Ultralytics' ONNX exporter. With `data`, also return its metrics."""
    from ultralytics import YOLO

    model_copy = shutil.copyfile(model, directory / "model.pt")
    loaded = checkpoint.load_checkpoint(model_copy)
    YOLO(model_copy).export(format="onnx", imgsz=loaded.imgsz, device="cpu")
    if data is None:
        return {}
    dataset = api.load_model_and_dataset(model, data, imgsz=None, trust_model=False)[1]
    return get_metrics(stages.evaluate_model(loaded, dataset, Hardware.acquire()))


def resize_checkpoint(directory: Path, model: Path, data: Path, imgsz: ImageSize) -> Result:
    """Save, export and evaluate `model` at the input size `imgsz`, without training."""
    resized, dataset = api.load_model_and_dataset(model, data, imgsz=imgsz, trust_model=False)
    checkpoint.save_checkpoint(resized, directory / "model.pt")
    export_checkpoint(directory)
    return get_metrics(stages.evaluate_model(resized, dataset, Hardware.acquire()))


def quantize_checkpoint(directory: Path, model: Path, data: Path, float_score: float) -> Result:
    """Evaluate `model` in INT8 as a sweep does, and export it with its floating-point layers marked."""
    loaded, dataset = api.load_model_and_dataset(model, data, imgsz=None, trust_model=True)
    evaluation = evaluate_conversion(
        loaded, dataset, Target(precision="int8"), Hardware.acquire(), float_score
    )
    export_onnx(loaded.model, directory / "unmarked.onnx", loaded.imgsz)
    with mark_float_layers(directory / "unmarked.onnx", evaluation.float_layers) as marked_path:
        shutil.copyfile(marked_path, directory / "model.onnx")
    return get_scores(evaluation) | compute_model_size(loaded).model_dump()


def train_sparse_model(directory: Path, model: Path, data: Path, strength: float, epochs: int) -> Result:
    """Run method 1's sparse training. `strength=1` is the coefficient that takes the median γ to zero."""
    start, dataset = api.load_model_and_dataset(model, data, imgsz=None, trust_model=False)
    gamma = stages.compute_median_gamma(start.model)
    sparsity = strength * stages.compute_sparsity_coefficient(
        gamma, dataset, SparseSettings(epochs=epochs), TrainSettings()
    )
    slimsweep.sparsify(model, data, directory / "model.pt", sparsity=sparsity, epochs=epochs, overwrite=True)
    return {"sparsity": sparsity}


def measure_layer_latencies(_: Path, imgsz: ImageSize, precision: str = "fp32") -> Result:
    client = TargetClient(Target.parse({"precision": precision}))
    return {"times": measure_layer_latency_model(client, imgsz).model_dump()}


def prune_checkpoint(
    directory: Path, model: Path, data: Path, times: Result | None = None, **settings: Any
) -> Result:
    start, dataset = api.load_model_and_dataset(model, data, imgsz=None, trust_model=False)
    prune_settings, hardware = PruneSettings(**settings), Hardware.acquire()
    context = PruningContext(
        dataset=dataset,
        removable_levels=None
        if prune_settings.levels == "keep"
        else find_removable_levels(start, dataset, hardware),
        latency_model=LayerLatencyModel(**times) if times else None,
        hardware=hardware,
    )
    checkpoint.save_checkpoint(prune_model(start, prune_settings, context)[0], directory / "model.pt")
    return export_checkpoint(directory)


def finetune_checkpoint(
    directory: Path, model: Path, data: Path, teacher: Path | None = None, **settings: Any
) -> Result:
    """Fine-tune and export `model`. An interrupted job resumes from its last saved epoch."""
    finetune, training = parse_settings_groups(settings, FinetuneSettings, TrainSettings)
    # The benchmark created `model`, which may hold Torch-Pruning's replacement modules.
    start, dataset = api.load_model_and_dataset(model, data, imgsz=None, trust_model=True)
    base = checkpoint.load_checkpoint(teacher) if teacher else None
    hardware, resume_path = Hardware.acquire(), directory / "resume.pt"
    trained = api.run_training(
        stages.finetune_model(start, dataset, finetune, training, hardware, resume_path, base=base)
    )
    checkpoint.save_checkpoint(trained, directory / "model.pt")
    return export_checkpoint(directory) | get_metrics(stages.evaluate_model(trained, dataset, hardware))


def export_checkpoint(directory: Path) -> Result:
    loaded = checkpoint.load_checkpoint(directory / "model.pt", trust=True)
    export_onnx(loaded.model, directory / "model.onnx", loaded.imgsz)
    return compute_model_size(loaded).model_dump()


def get_scores(evaluation: EvaluationResult | ConvertedEvaluation) -> Result:
    return {"val": evaluation.val.map50_95, "test": (evaluation.test or evaluation.val).map50_95}


def get_metrics(evaluation: EvaluationResult) -> Result:
    return get_scores(evaluation) | {"gflops": evaluation.gflops, "params": evaluation.params}
