"""Prunes a model with Torch-Pruning.

As in its own YOLOv8 example, each C2f becomes a block with two convolutions in place of its split.
The example does not prune the head. Here its hidden layers are pruned too, which improves the result.
"""

import copy
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import recipes
import torch
import torch_pruning as tp
from jobs import Result
from torch import nn
from ultralytics.nn.modules import C2PSA, A2C2f, C2f

from slimcore import api
from slimcore.config.stage_settings import TrainSettings
from slimcore.hardware import Hardware
from slimcore.pruning.fisher_criterion import FISHER_IMAGE_COUNT
from slimcore.training.batch_source import iterate_training_batches
from slimcore.training.recipe import Recipe
from slimcore.yolo import blocks, checkpoint
from slimcore.yolo.export import count_gflops
from slimcore.yolo.loss import TaskLoss

IMPORTANCES: dict[str, tuple[Callable[[], Any], bool]] = {
    "L2, each layer alike": (tp.importance.GroupMagnitudeImportance, False),
    "L2": (tp.importance.GroupMagnitudeImportance, True),
    "LAMP": (tp.importance.LAMPImportance, True),
    "Taylor": (tp.importance.GroupTaylorImportance, True),
}
"""Each importance class, and whether it ranks channels globally. The example uses the first."""


class UnsplitC2f(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        self.bypass, self.main = (
            _slice_channels(block.cv1, slice(start, start + block.c)) for start in (0, block.c)
        )
        self.m, self.cv2 = block.m, block.cv2
        for name in ("i", "f", "type", "np"):
            setattr(self, name, getattr(block, name, None))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        outputs = itertools.accumulate(self.m, lambda y, inner: inner(y), initial=self.main(x))
        return self.cv2(torch.cat([self.bypass(x), *outputs], 1))


def _slice_channels(conv: Any, rows: slice) -> Any:
    sliced = copy.deepcopy(conv)
    for tensor in (
        sliced.conv.weight,
        sliced.bn.weight,
        sliced.bn.bias,
        sliced.bn.running_mean,
        sliced.bn.running_var,
    ):
        tensor.data = tensor.data[rows].clone()
    sliced.conv.out_channels = sliced.bn.num_features = rows.stop - rows.start
    return sliced


class _Pruner(tp.pruner.BasePruner):
    def _round_to(self, n_pruned: int, current_channels: int, round_to: int) -> int:
        """Keep `round_to` channels. The default rounds a layer down to 0 channels, and then skips it."""
        return min(
            super()._round_to(n_pruned, current_channels, round_to), max(0, current_channels - round_to)
        )


def prune_with_torch_pruning(
    directory: Path, model: Path, data: Path, importance: str, align: int, ratio: float
) -> Result:
    """Bisect for the smallest model that removes at most `ratio` of the FLOPs, and export it."""
    start, dataset = api.load_model_and_dataset(model, data, imgsz=None, trust_model=False)
    for name, block in list(start.model.named_modules()):
        if isinstance(block, C2f):
            start.model.set_submodule(name, UnsplitC2f(block))
    start.model.requires_grad_(True)
    recipe = Recipe(
        optimizer="sgd", lr=0, epochs=1, images=len(dataset.splits["train"]), train=TrainSettings()
    )
    gradient_model = copy.deepcopy(start.model).train()
    loss = TaskLoss(gradient_model, start.args)
    batches = iterate_training_batches(dataset, start.args, recipe, Hardware.acquire("cpu"))
    batch_count = FISHER_IMAGE_COUNT // recipe.batch if importance == "Taylor" else 1
    for batch in itertools.islice(batches, batch_count):
        loss(gradient_model(batch["img"]), batch)[0].backward()
    min_gflops = (1 - ratio) * count_gflops(start.model, start.imgsz)
    best, low, high = start.model, 0.0, 1.0
    for _ in range(8):
        channel_ratio, pruned = (low + high) / 2, copy.deepcopy(start.model)
        for parameter, trained in zip(pruned.parameters(), gradient_model.parameters(), strict=True):
            parameter.grad = torch.zeros_like(parameter) if trained.grad is None else trained.grad.clone()
        importance_class, is_global = IMPORTANCES[importance]
        _Pruner(
            pruned,
            blocks.create_probe_image(pruned),
            importance=importance_class(),
            global_pruning=is_global,
            pruning_ratio=channel_ratio,
            round_to=align,
            ignored_layers=_list_ignored_layers(pruned),
            output_transform=lambda outputs: blocks.list_prediction_tensors(outputs[1]),
        ).step()
        if count_gflops(pruned, start.imgsz) >= min_gflops:
            best, low = pruned, channel_ratio
        else:
            high = channel_ratio
    checkpoint.save_checkpoint(checkpoint.Checkpoint(best, start.args), directory / "model.pt")
    return recipes.export_checkpoint(directory)


def _list_ignored_layers(model: Any) -> list[nn.Module]:
    """Return the output layers, and attention blocks, whose reshapes depend on their width."""
    head = model.model[-1]
    ignored: list[nn.Module] = [
        layer for layer in head.modules() if isinstance(layer, nn.Conv2d) and layer.bias is not None
    ]
    if hasattr(head, "proto"):
        ignored.append(head.proto.cv3)
    for block in model.modules():
        if isinstance(block, C2PSA | A2C2f):
            ignored += [block.cv1, block.m]
    return ignored
