"""Selection of a network's trainable parameters, and their exponential moving average."""

import torch
from ultralytics.utils.torch_utils import ModelEMA

from slimcore.yolo.checkpoint import Network


def unfreeze_parameters(model: Network) -> None:
    """Enable gradients for all parameters except the DFL convolution, whose weights are constants."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".dfl." not in name)


class ExponentialMovingAverage:
    """Ultralytics' `ModelEMA`, with the decay in a device tensor so that a CUDA graph can replay it."""

    def __init__(self, model: Network) -> None:
        stock = ModelEMA(model)
        self.network, self._get_decay = stock.ema, stock.decay
        self._averages, self._sources = (
            [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]
            for network in (self.network, model)
        )
        self._source_weight = self._sources[0].new_zeros(())

    def set_step(self, step: int) -> None:
        """Set the decay for the update after optimizer step `step`, counted from 1."""
        self._source_weight.fill_(1 - self._get_decay(step))

    def update(self) -> None:
        """Move the averages toward the model's current weights, with the decay from `set_step`."""
        differences = torch._foreach_sub(self._sources, self._averages)
        torch._foreach_mul_(differences, self._source_weight)
        torch._foreach_add_(self._averages, differences)
