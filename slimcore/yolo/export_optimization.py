"""Rewrites of a fused network that preserve its outputs and reduce the latency of its export."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from ultralytics.nn.modules import block as stock
from ultralytics.nn.modules.conv import Conv

from slimcore.pruning.graph.activations import is_elementwise_module, list_channel_tensors
from slimcore.yolo.checkpoint import Network

_SPLIT_BLOCK_TYPES = (stock.C2, stock.C2f, stock.C2PSA, stock.PSA, stock.RepNCSPELAN4)
"""Blocks that split the output of `cv1` into two halves and make no other use of it."""


def optimize_for_export(fused_model: Network) -> None:
    """Rewrite `fused_model` in place. Afterwards it is valid only for export."""
    for block in list(fused_model.modules()):
        # Skip user subclasses, which may use the tensor in other ways.
        if isinstance(block, _SPLIT_BLOCK_TYPES) and type(block).__module__ == stock.__name__:
            is_split_redundant = isinstance(block, stock.C2f) and not len(block.m)
            if is_split_redundant:
                block.forward = nn.Sequential(block.cv1, block.cv2).forward
            elif _is_splittable(block.cv1):
                block.cv1 = _SplitConv(block.cv1)
    head = fused_model.model[-1]
    if isinstance(getattr(head, "dfl", None), stock.DFL):
        head.dfl = _DflDecoder(head.dfl.conv.weight.flatten())


def _is_splittable(conv: Any) -> bool:
    """Return whether `conv` is a plain Conv whose activation can be applied to each half separately."""
    if type(conv) is not Conv or type(conv.conv) is not nn.Conv2d or conv.conv.groups != 1:
        return False
    activation: Any = conv.act
    channel_count = conv.conv.out_channels
    return is_elementwise_module(activation, channel_count) and not list_channel_tensors(
        activation, channel_count
    )


class _SplitConv(nn.Module):
    """One convolution per half, because a split makes runtimes convert from and to their blocked layout."""

    def __init__(self, original: Conv) -> None:
        super().__init__()
        self.act = original.act
        self.halves = nn.ModuleList(copy.deepcopy(original.conv) for _ in range(2))
        for half, weight, bias in zip(
            self.halves, original.conv.weight.chunk(2), original.conv.bias.chunk(2), strict=True
        ):
            half.weight.data, half.bias.data = weight.clone(), bias.clone()

    def forward(self, x: Tensor) -> "_SplitOutputs":
        return _SplitOutputs(self.act(half(x)) for half in self.halves)


class _SplitOutputs(list[Tensor]):
    def chunk(self, *_: Any, **__: Any) -> list[Tensor]:
        return list(self)

    split = chunk


class _DflDecoder(nn.Module):
    """The DFL box decoder, with anchors as the innermost axis so that every operation is vectorized."""

    moments: Tensor

    def __init__(self, bins: Tensor) -> None:
        super().__init__()
        self.register_buffer("moments", torch.stack([bins, torch.ones_like(bins)]))

    def forward(self, x: Tensor) -> Tensor:
        batch, _, anchors = x.shape
        logits = x.view(batch * 4, -1, anchors)
        weighted, total = (self.moments @ (logits - logits.amax(1, keepdim=True)).exp()).split(1, 1)
        return (weighted / total).view(batch, 4, anchors)
