"""Properties of Ultralytics' blocks that tracing cannot infer: which are removable or training-only."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import keystr, tree_leaves_with_path
from ultralytics.nn.modules import block as stock
from ultralytics.nn.modules import conv as stock_conv

from slimcore.yolo.checkpoint import Network, get_input_channels, get_input_stride

BOTTLENECK_TYPES = (
    stock.Bottleneck,
    stock.GhostBottleneck,
    stock.CIB,
    stock.PSABlock,
    stock.PSA,
    stock.ABlock,
)
"""Blocks that can be replaced by an identity if their input and output have the same shape."""

_STAGE_TYPES = (
    stock_conv.Conv,
    stock.C2f,
    stock.C3,
    stock.RepNCSPELAN4,
    stock.SPPF,
    stock.C2PSA,
    stock.A2C2f,
)
"""Blocks that are also removable if they are one element of a sequence."""

_CONCAT_BLOCK_TYPES = (stock.C2f, stock.A2C2f)
"""Blocks that concatenate the outputs of all elements of their list `m` as the input of `cv2`."""

_TRAINING_ONLY_BRANCHES = (
    (stock_conv.RepConv, "conv2"),
    (stock_conv.Conv2, "cv2"),
    (stock.RepVGGDW, "conv1"),
    (stock.Proto26, "semseg"),
)


def get_head_name(model: Network) -> str:
    """Return the name that `named_modules()` gives the head."""
    return f"model.{len(model.model) - 1}"


def can_be_skipped(model: Network, name: str) -> bool:
    """Return whether the type and position of the module `name` allow replacing it by an identity."""
    module, parent = model.get_submodule(name), model.get_submodule(name.rpartition(".")[0])
    is_sequential = type(parent) is nn.Sequential or find_concat_consumer(model, name) is not None
    return isinstance(module, BOTTLENECK_TYPES) or (is_sequential and isinstance(module, _STAGE_TYPES))


def find_training_only_modules(model: Network) -> set[nn.Module]:
    """Return the modules that fusing removes or merges into a parallel branch."""
    head = model.model[-1]
    roots = [
        child for name, child in head.named_children() if name.startswith("one2one_") or name == "cv4_sigma"
    ]
    for module in model.modules():
        roots += [
            getattr(module, name)
            for block_type, name in _TRAINING_ONLY_BRANCHES
            if isinstance(module, block_type)
        ]
    return {module for root in roots for module in root.modules()}


@contextmanager
def enable_all_branches(model: Network) -> Iterator[None]:
    """Enable training-only branches, without gradients, randomness or updates of BatchNorm statistics."""
    modes = [(module, module.training) for module in model.modules()]
    for module, _ in modes:
        is_random = isinstance(module, nn.Dropout | nn.Dropout2d | nn.RReLU)
        module.training = not is_random and not hasattr(module, "running_mean")
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


def create_probe_image(model: Network) -> torch.Tensor:
    """Create the smallest zero image for which only global pooling gives a 1×1 feature map."""
    input_size = 2 * get_input_stride(model)
    return torch.zeros(
        1, get_input_channels(model), input_size, input_size, device=next(model.parameters()).device
    )


def list_prediction_tensors(outputs: Any) -> list[torch.Tensor]:
    """List the prediction tensors in `outputs`, excluding `feats`, of which only the spatial size is used."""
    return [tensor for path, tensor in tree_leaves_with_path(outputs) if "feats" not in keystr(path)]


def has_split_width(module: nn.Module, width: int) -> bool:
    """Return whether `module.c`, the split size in its forward pass or its export, equals `width`."""
    return getattr(module, "c", None) == width


def set_split_width(module: Any, width: int) -> None:
    """Set the channel count at which `module` splits its tensor."""
    module.c = width


def find_concat_consumer(model: Network, name: str) -> str | None:
    """Return the name of the convolution that reads both the input and the output of block `name`, if any."""
    parent, _, _ = name.rpartition(".m.")
    if (
        parent
        and name.removeprefix(f"{parent}.m.").isdigit()
        and isinstance(model.get_submodule(parent), _CONCAT_BLOCK_TYPES)
    ):
        return f"{parent}.cv2.conv"
    return None


def create_identity_layer(removed: nn.Module) -> Any:
    """Create an identity to replace `removed`. For a numbered layer, it inherits the index and sources."""
    identity: Any = nn.Identity()
    if hasattr(removed, "i"):
        identity.i, identity.f, identity.np, identity.type = removed.i, removed.f, 0, "torch.nn.Identity"
    return identity


def has_shortcut(layer: nn.Module) -> bool:
    """Return whether a numbered layer has a residual connection."""
    first = layer[0] if isinstance(layer, nn.Sequential) else layer
    return getattr(first, "add", False) is True or getattr(first, "gamma", None) is not None
