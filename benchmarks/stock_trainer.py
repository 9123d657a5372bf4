"""Ultralytics' own trainer, set up as well as it can be for a short run on a pruned network."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from slimcore.hardware import Hardware
from slimcore.image_size import get_height_width
from slimcore.training import recipe
from slimcore.yolo import checkpoint
from slimcore.yolo.checkpoint import Checkpoint

AUGMENTATION = ("hsv_h", "hsv_s", "hsv_v", "degrees", "translate", "scale", "flipud", "fliplr", "mosaic")


def train_stock(
    start: Checkpoint,
    data: Path,
    hardware: Hardware,
    *,
    epochs: int,
    batch: int,
    threads: int | None,
    callbacks: dict[str, Callable[[Any], None]],
    **arguments: Any,
) -> Checkpoint:
    """`data` must be a copy, as stock writes caches beside the labels. Nothing is scored."""
    from ultralytics import YOLO, settings

    # These are slimsweep's own Ultralytics settings. The integrations would log to the working directory.
    settings.update(mlflow=False, raytune=False)
    on_gpu = hardware.device.type == "cuda"
    with tempfile.TemporaryDirectory() as project:
        checkpoint.save_checkpoint(start, Path(project, "start.pt"))
        yolo = YOLO(Path(project, "start.pt"))
        stock_trainer: Any = yolo.task_map[yolo.task]["trainer"]

        class Trainer(stock_trainer):
            def get_model(self, *_: Any, **__: Any) -> Any:
                """Train the network as it is. Stock would rebuild a pruned one at full size."""
                return yolo.model.requires_grad_().train()

            def validate(self) -> tuple[dict[str, float], float]:
                return {}, 0.0

            def final_eval(self) -> None:
                """It would score the run twice more."""

        if threads:
            yolo.add_callback("on_train_start", lambda _: torch.set_num_threads(threads))
        for event, callback in callbacks.items():
            yolo.add_callback(event, callback)
        yolo.train(
            trainer=Trainer,
            data=str(data),
            # Stock trains on squares only.
            imgsz=max(get_height_width(start.imgsz)),
            epochs=epochs,
            batch=batch,
            nbs=batch,
            momentum=recipe.MOMENTUM,
            warmup_epochs=recipe.WARMUP_FRACTION * epochs,
            warmup_bias_lr=0.0,
            device=hardware.device.index or 0 if on_gpu else "cpu",
            workers=hardware.loader_worker_count,
            # With float16 its check downloads a model; on a CPU it has no mixed precision.
            amp="bf16" if on_gpu else False,
            cache="ram",
            deterministic=False,
            val=False,
            save=False,
            plots=False,
            project=project,
            **{name: start.args[name] for name in AUGMENTATION},
            **{"close_mosaic": round(recipe.CLOSE_MOSAIC_FRACTION * epochs)} | arguments,
        )
        return Checkpoint(checkpoint.load_checkpoint(yolo.trainer.last, trust=True).model, start.args)
