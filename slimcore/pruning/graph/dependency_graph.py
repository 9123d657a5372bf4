"""The channel dependency graph. Channels that must be pruned together share one id."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from slimcore.yolo.layers import strip_conv_suffix

ChannelIds = NDArray[np.int64]
KeepMask = NDArray[np.bool_]
"""For each channel id, whether its channels are kept."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Layer:
    """A convolution or a linear layer."""

    name: str
    inputs: ChannelIds
    outputs: ChannelIds
    depthwise: bool
    macs_per_pair: float
    """Multiply-adds at inference for one input and one output channel, at the traced size."""
    smooth_positions: int
    """The number of output positions if a smooth activation such as SiLU follows, and otherwise 0."""
    input_size: int

    @property
    def label(self) -> str:
        """The name in reports, which omits the `.conv` suffix."""
        return strip_conv_suffix(self.name)


@dataclass(frozen=True, kw_only=True, eq=False)
class NormLayer:
    """A BatchNorm layer."""

    name: str
    channels: ChannelIds
    source_layer: str | None
    """The layer whose output it normalizes."""


@dataclass(frozen=True, kw_only=True, eq=False)
class ChannelGroup:
    """Channel ids that are pruned to one aligned channel count."""

    parts: tuple[ChannelIds, ...]
    """Several if a tensor is split evenly, as in C2f. All parts must keep the same channel count."""
    shortcut: bool
    """Whether any of the ids is an operand of a residual addition."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Block:
    """A module whose input and output have the same shape."""

    name: str
    is_bottleneck: bool
    """Whether threshold criteria may remove it. False for a single convolution or an entire stage."""
    inputs: ChannelIds
    outputs: ChannelIds
    concat_consumer: str | None
    """A layer whose input has the block's output concatenated directly after the block's input."""
    concat_offset: int
    """The index of the block's first output channel among the inputs of `concat_consumer`."""

    @property
    def shortcut(self) -> bool:
        """Whether the block adds its input to its output."""
        return np.array_equal(self.inputs, self.outputs)

    def is_adjacent_to(self, other: "Block") -> bool:
        """Return whether the blocks are nested, or share any input or output channel."""
        shared_ids = np.intersect1d([*self.inputs, *self.outputs], [*other.inputs, *other.outputs])
        return (
            bool(len(shared_ids))
            or is_inside_module(self.name, other.name)
            or is_inside_module(other.name, self.name)
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class DependencyGraph:
    """The layers of a model, with the id of each of their channels."""

    id_count: int
    input_size: int
    """The height and width of the traced image."""
    layers: tuple[Layer, ...]
    norms: tuple[NormLayer, ...]
    groups: tuple[ChannelGroup, ...]
    """The prunable ids. Any other id is pinned."""
    blocks: tuple[Block, ...]
    splits: dict[str, ChannelIds]
    """Modules that store the width of their split, with the ids of its first part."""
    pinned_modules: tuple[str, ...]
    """Modules that cannot be pruned, because they use an operation that the tracer does not support."""
    unsupported_operations: dict[str, str]
    """For each of those modules, its class and the first such operation."""
    activations: dict[str, ChannelIds]
    """Elementwise modules with per-channel parameters, with the ids of their channels."""

    def create_full_mask(self) -> KeepMask:
        """Return a mask that keeps every id."""
        return np.ones(self.id_count, dtype=bool)


@dataclass(frozen=True, eq=False)
class PruningPlan:
    """The channels to keep and the blocks to remove in one pruning step."""

    keep_mask: KeepMask
    removed_blocks: tuple[Block, ...] = ()

    def is_removed(self, name: str) -> bool:
        """Return whether the layer `name` is inside a removed block."""
        return name.startswith(tuple(f"{block.name}." for block in self.removed_blocks))


def is_inside_module(name: str, module_name: str) -> bool:
    """Return whether `name` is `module_name` or one of its submodules."""
    return f"{name}.".startswith(f"{module_name}.")
