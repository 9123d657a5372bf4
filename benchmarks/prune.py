"""Measures the seconds to trace and prune the largest stock models, in memory.

python benchmarks/prune.py
"""

import time
from pathlib import Path

import torch

from slimcore.config.stage_settings import PruneSettings
from slimcore.data.dataset import Dataset
from slimcore.hardware import Hardware
from slimcore.pruning.pruner import prune_model
from slimcore.yolo.architecture import Architecture

MODELS = ("yolov3", "yolov5x", "yolov6x", "yolov8x", "yolov9e", "yolov10x", "yolo11x", "yolo12x", "yolo26x")
METHODS = {
    "method 1": PruneSettings(ratio=0.7),
    "method 2": PruneSettings(ratio=0.7, mode="combined", criterion="gamma_weights"),
}


def main() -> None:
    Hardware.acquire("cpu")
    names = {index: str(index) for index in range(80)}
    dataset = Dataset(source=Path(), root=Path(), task="detect", names=names, splits={}, digest="")
    for name in MODELS:
        start = Architecture.from_file(Path(f"{name}.yaml")).build_model(dataset, imgsz=640)
        for norm in start.model.modules():
            if isinstance(norm, torch.nn.BatchNorm2d):
                torch.nn.init.uniform_(norm.weight)
        line = f"{name:9}"
        for method, settings in METHODS.items():
            start_time = time.perf_counter()
            prune_model(start, settings)
            line += f"  {method}: {time.perf_counter() - start_time:.2f} s"
        print(line, flush=True)


if __name__ == "__main__":
    main()
