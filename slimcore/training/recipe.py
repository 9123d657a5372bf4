"""The optimizer and learning rate schedule of a run. Every phase scales with the epoch count."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from slimcore.config.stage_settings import TrainSettings
from slimcore.training.muon import Muon, is_muon_parameter

MOMENTUM = 0.9
WARMUP_FRACTION = 0.05
FINAL_LR_FACTOR = 0.01
CLOSE_MOSAIC_FRACTION = 0.15
"""Fraction of the epochs, at the end of a run, that train without mosaics, to match inference."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The resolved hyperparameters of one training run."""

    optimizer: Literal["sgd", "adamw", "muon"]
    lr: float
    epochs: int
    images: int
    """The size of the train split."""
    train: TrainSettings
    augment: float = 1.0
    """Scales the strength of the augmentation and the number of mosaic epochs."""
    distill: float = 0.0
    """The weight of the distillation loss."""
    echo: int = 1
    """The number of times that each augmented batch is used."""

    @property
    def batch(self) -> int:
        return min(self.train.batch, self.images)

    @property
    def accumulate(self) -> int:
        return min(self.train.accumulate, self.images // self.batch)

    @property
    def steps_per_epoch(self) -> int:
        """Counts full batches only, so that shapes are constant. Each epoch drops different images."""
        return self.images // (self.batch * self.accumulate)

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    @property
    def mosaic_epoch_count(self) -> int:
        return round(self.augment * (self.epochs - round(CLOSE_MOSAIC_FRACTION * self.epochs)))

    def get_learning_rate(self, step: int) -> float:
        """Return the rate at zero-based `step`: linear warmup, multiplied by linear decay."""
        warmup_factor = min(1.0, (step + 1) / max(1.0, WARMUP_FRACTION * self.steps))
        return self.lr * warmup_factor * (1 - (1 - FINAL_LR_FACTOR) * step / self.steps)

    def compute_total_displacement(self, gradient: Callable[[float], float]) -> float:
        """Return the distance that Nesterov SGD moves a weight over the run.

        Args:
            gradient: Maps the completed fraction of the run to the weight's gradient.
        """
        displacement = velocity = 0.0
        for step in range(self.steps):
            step_gradient = gradient(step / self.steps)
            velocity = MOMENTUM * velocity + step_gradient
            displacement += self.get_learning_rate(step) * (step_gradient + MOMENTUM * velocity)
        return displacement

    def build_optimizers(
        self, model: nn.Module, lr: torch.Tensor, weight_decay: float, dtype: torch.dtype
    ) -> list[torch.optim.Optimizer]:
        """Return optimizers that together update every trainable parameter of `model`.

        Args:
            model: The network, already on its device.
            lr: A scalar on that device, which the caller sets before each step.
            weight_decay: Applied to the weights that Muon does not update, but not to biases or norms.
            dtype: The training precision.
        """
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        muon_weights = [p for p in trainable if self.optimizer == "muon" and is_muon_parameter(p)]
        other_parameters = [p for p in trainable if not (muon_weights and is_muon_parameter(p))]
        groups = [
            {"params": [p for p in other_parameters if p.ndim > 1], "weight_decay": weight_decay},
            {"params": [p for p in other_parameters if p.ndim <= 1], "weight_decay": 0.0},
        ]
        if self.optimizer != "sgd":
            is_graphed = lr.is_cuda and self.train.cuda_graph
            adamw = torch.optim.AdamW(groups, lr, betas=(MOMENTUM, 0.999), fused=True, capturable=is_graphed)
            return (
                [adamw, Muon(muon_weights, lr, MOMENTUM, dtype, pad=is_graphed)] if muon_weights else [adamw]
            )
        sgd = torch.optim.SGD(groups, lr, momentum=MOMENTUM, nesterov=True, fused=True)
        # Fused SGD leaves its momentum uninitialised when a loss scaler skips the first step.
        sgd.state.update(
            {parameter: {"momentum_buffer": torch.zeros_like(parameter)} for parameter in trainable}
        )
        return [sgd]
