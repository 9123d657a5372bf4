"""The model as a graph of numbered layers, and the removal of detection levels from it."""

from typing import Any

from torch import nn
from ultralytics.nn.modules import Concat, Detect
from ultralytics.nn.modules.block import Proto26

from slimcore.yolo.blocks import create_identity_layer
from slimcore.yolo.checkpoint import Network, get_unpruned_strides


def get_level_strides(model: Network) -> list[int]:
    """Return the strides of the head's levels, in anchor order. The list is empty for a classifier."""
    head = model.model[-1]
    return [int(stride) for stride in head.stride] if isinstance(head, Detect) else []


def needs_first_level(model: Network) -> bool:
    """Return whether the head computes mask prototypes, which read its first level."""
    return hasattr(model.model[-1], "proto")


def get_source_layers(model: Network, index: int) -> list[int]:
    """Return the absolute indices of the layers that layer `index` reads. The input image is -1."""
    sources = model.model[index].f
    if isinstance(sources, int):
        sources = [sources]
    return [source if source >= 0 else index + source for source in sources]


def is_concat(model: Network, index: int) -> bool:
    return isinstance(model.model[index], Concat)


def find_reachable_layers(model: Network) -> set[int]:
    """Return the indices of the head and of all layers that it depends on."""
    reachable = {len(model.model) - 1}
    for index in reversed(range(len(model.model))):
        if index in reachable:
            reachable.update(source for source in get_source_layers(model, index) if source >= 0)
    return reachable


def select_levels(model: Network, level_indices: list[int]) -> None:
    """Reduce the head in place to the consecutive levels at `level_indices`. See `set_model_strides`."""
    head = model.model[-1]
    for name, branches in head.named_children():
        if isinstance(branches, nn.ModuleList) and len(branches) == head.nl:
            setattr(head, name, nn.ModuleList(branches[level] for level in level_indices))
    if isinstance(getattr(head, "proto", None), Proto26):
        head.proto.feat_refine = head.proto.feat_refine[: len(level_indices) - 1]
    head.nl, head.stride, head.shape = len(level_indices), head.stride[level_indices], None
    set_source_layers(model, head.i, [get_source_layers(model, head.i)[level] for level in level_indices])


def set_model_strides(model: Network, max_layer_stride: int) -> None:
    """Set `model.stride` to the head's strides, followed by `max_layer_stride` if that is larger.

    Stock Ultralytics pads to the largest entry for a dynamic export, for test-time augmentation and, above
    32, for every prediction. Less padding than the deepest layer requires would fail in a concatenation.
    """
    strides = get_level_strides(model)
    if max_layer_stride > max(strides):
        strides.append(max_layer_stride)
    model.unpruned_strides = get_unpruned_strides(model)
    model.stride = model.stride.new_tensor(strides)


def has_removed_levels(model: Network) -> bool:
    """Return whether the head has fewer detection levels than the architecture was built with."""
    return 0 < len(get_level_strides(model)) < len(get_unpruned_strides(model))


def set_source_layers(model: Network, index: int, new_sources: list[int]) -> None:
    """Set the inputs of layer `index`, and replace each layer that becomes unreachable by an identity."""
    layer: Any = model.model[index]
    layer.f = new_sources
    if is_concat(model, index) and len(new_sources) == 1:
        layer.f = new_sources[0]
        model.model[index] = create_identity_layer(layer)
    reachable = find_reachable_layers(model)
    for unreachable in set(range(len(model.model))) - reachable:
        model.model[unreachable].f = -1
        model.model[unreachable] = create_identity_layer(model.model[unreachable])
    model.save = sorted({*model.save, *new_sources} & reachable)
