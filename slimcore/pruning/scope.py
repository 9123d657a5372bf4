"""The pruning scope: the channels and blocks that may be removed, which sparse training also penalizes."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np
from numpy.typing import NDArray

from slimcore.config.base import SettingError
from slimcore.config.stage_settings import PruningScopeSettings
from slimcore.errors import SlimError
from slimcore.pruning.graph.dependency_graph import (
    Block,
    ChannelGroup,
    DependencyGraph,
    KeepMask,
    is_inside_module,
)


@dataclass(frozen=True, eq=False)
class PrunableSet:
    """The channel groups and blocks that the settings allow to be removed."""

    groups: tuple[ChannelGroup, ...]
    blocks: tuple[Block, ...]
    """The bottlenecks, which threshold criteria may remove."""
    skippable_blocks: tuple[Block, ...]
    """Every block that the identity or a linear map can replace, which `fisher` may remove."""
    channels: dict[str, NDArray[np.bool_]]
    """By BatchNorm name, a mask of its channels in `groups` or `blocks`. All-false masks are omitted."""
    blocking_modules: tuple[str, ...] = ()
    """If no channel of the model can be pruned with any settings, the modules that pin the channels."""

    @property
    def channel_count(self) -> int:
        return sum(int(mask.sum()) for mask in self.channels.values())


def check_exempt_patterns(graph: DependencyGraph, settings: PruningScopeSettings) -> None:
    """Raise `SettingError` if a pattern in `settings.exempt` matches no layer."""
    for pattern in settings.exempt:
        if not any(match_module_pattern(layer.name, pattern) for layer in graph.layers):
            examples = ", ".join(layer.label for layer in graph.layers[1:3])
            raise SettingError(
                f"`exempt: {pattern}` matches no layer. Layers have names such as {examples}.",
                ["prune", "exempt"],
            )


def find_prunable_set(graph: DependencyGraph, settings: PruningScopeSettings, head_name: str) -> PrunableSet:
    """Apply `mode`, `exempt` and `keep_head` to the groups and blocks of `graph`."""
    patterns = (*settings.exempt, head_name) if settings.keep_head else settings.exempt
    exempt_layers = [
        layer
        for layer in graph.layers
        if any(match_module_pattern(layer.name, pattern) for pattern in patterns)
    ]
    exempt_mask = ~graph.create_full_mask()
    for layer in exempt_layers:
        exempt_mask[layer.outputs] = True
    groups = tuple(
        group
        for group in graph.groups
        if settings.mode != "layers"
        and not (settings.mode == "no_shortcuts" and group.shortcut)
        and not exempt_mask[np.concatenate(group.parts)].any()
    )
    candidate_blocks = tuple(
        block
        for block in graph.blocks
        if settings.mode in {"layers", "combined"}
        and not any(is_inside_module(layer.name, block.name) for layer in exempt_layers)
    )
    blocks = tuple(block for block in candidate_blocks if block.is_bottleneck)
    unpinned_mask = build_group_mask(graph, graph.groups)
    skippable_blocks = tuple(
        block
        for block in candidate_blocks
        if block.shortcut or _has_only_conv_consumers(graph, block, unpinned_mask)
    )
    group_mask = build_group_mask(graph, groups)
    masks = {
        norm.name: group_mask[norm.channels]
        | any(is_inside_module(norm.name, block.name) for block in blocks)
        for norm in graph.norms
    }
    channels = {name: mask for name, mask in masks.items() if mask.any()}
    blocking_modules = [f"{name} ({cause})" for name, cause in graph.unsupported_operations.items()]
    return PrunableSet(
        groups, blocks, skippable_blocks, channels, () if graph.groups else tuple(blocking_modules)
    )


def _has_only_conv_consumers(graph: DependencyGraph, block: Block, unpinned_mask: KeepMask) -> bool:
    """Return whether the block's output feeds no addition, and only dense convolutions read all of it."""
    output_mask = ~graph.create_full_mask()
    output_mask[block.outputs] = True
    outer_layers = [layer for layer in graph.layers if not is_inside_module(layer.name, block.name)]
    return (
        bool(unpinned_mask[block.outputs].all())
        and not any(output_mask[layer.outputs].any() for layer in outer_layers)
        and not any(
            np.count_nonzero(output_mask[layer.inputs]) % len(block.outputs) for layer in outer_layers
        )
    )


def require_prunable_channels(prunable: PrunableSet, settings: PruningScopeSettings) -> None:
    """Raise `SlimError` with the cause if `prunable` is empty."""
    if prunable.channels:
        return
    if prunable.blocking_modules and settings.mode != "layers":
        raise SlimError(
            "No channel of this model can be pruned, because these modules use operations that combine "
            f"channels or depend on their count: {', '.join(prunable.blocking_modules[:5])}. "
            "Replace those modules, or remove whole blocks with mode `layers`."
        )
    missing = "removable block" if settings.mode == "layers" else "prunable channel"
    raise SlimError(
        f"With mode `{settings.mode}`, this model has no {missing}. Change `mode`, or shorten `exempt`."
    )


def build_group_mask(graph: DependencyGraph, groups: tuple[ChannelGroup, ...]) -> KeepMask:
    """Return a mask of the channel ids in `groups`."""
    mask = ~graph.create_full_mask()
    for group in groups:
        mask[np.concatenate(group.parts)] = True
    return mask


def match_module_pattern(name: str, pattern: str) -> bool:
    """Return whether the glob `pattern` matches the module `name` or one of its ancestors."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
