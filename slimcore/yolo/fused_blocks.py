"""Substitutes fused kernels into Ultralytics' convolution blocks, for GPU training."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from ultralytics.nn.modules.conv import Conv

from slimcore.yolo.checkpoint import Network

NormKernel = Callable[[Tensor, nn.BatchNorm2d], Tensor]
BiasKernel = Callable[[Tensor, Tensor], Tensor]


def clone_with_fused_norms(model: Network, kernel: NormKernel) -> Network:
    """Return a network for training that shares the tensors of `model`, which stays a stock model."""
    clone = copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})
    for block in _iterate_silu_blocks(clone, Conv.forward):
        norm = block.bn
        if type(norm) is nn.BatchNorm2d and norm.affine and norm.track_running_stats and norm.momentum:
            block.forward = functools.partial(_run_norm_block, block, kernel)
    for module in clone.modules():
        if type(module) is nn.Upsample:
            # Autocast would upsample in float32, and so double the size of the concatenation after it.
            module.forward = torch.autocast("cuda", enabled=False)(module.forward)  # type: ignore[method-assign]
    return clone


def fuse_biases(fused_model: Network, kernel: BiasKernel) -> None:
    """Replace each bias and SiLU by `kernel`, in place. The model must be fused and inference-only."""
    for block in _iterate_silu_blocks(fused_model, Conv.forward_fuse):
        bias, block.conv.bias = block.conv.bias, None
        block.forward = functools.partial(_run_bias_block, block.conv, bias, kernel)


def _iterate_silu_blocks(model: Network, forward: Callable[..., Tensor]) -> Iterator[Any]:
    """Subclasses and forks can override `forward`, so blocks are recognized by that function."""
    for module in model.modules():
        if getattr(module.forward, "__func__", None) is forward and type(module.act) is nn.SiLU:
            yield module


def _run_norm_block(block: Any, kernel: NormKernel, x: Tensor) -> Tensor:
    return kernel(block.conv(x), block.bn)


def _run_bias_block(conv: nn.Module, bias: Tensor, kernel: BiasKernel, x: Tensor) -> Tensor:
    return kernel(conv(x), bias)
