"""Resolves the channel couplings recorded in a forward pass into prunable channel groups."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from slimcore.pruning.graph.dependency_graph import ChannelGroup, ChannelIds


class ChannelCouplings:
    """Provisional channel ids, and the merges, pins and splits that constrain them."""

    def __init__(self) -> None:
        self.id_count = 0
        self.pinned: list[ChannelIds] = []
        self.shortcuts: list[ChannelIds] = []
        self.even_splits: list[list[ChannelIds]] = []
        self._allocated: list[ChannelIds] = []
        self._merged_pairs: list[tuple[ChannelIds, ChannelIds]] = []

    def allocate_ids(self, channel_count: int) -> ChannelIds:
        """Return `channel_count` new provisional ids."""
        self._allocated.append(np.arange(self.id_count, self.id_count + channel_count))
        self.id_count += channel_count
        return self._allocated[-1]

    def merge_ids(self, first: ChannelIds, second: ChannelIds) -> None:
        """Record that each id in `first` must be pruned with the id at the same index of `second`."""
        self._merged_pairs.append((first, second))

    def resolve_groups(self) -> tuple[ChannelIds, tuple[ChannelGroup, ...]]:
        """Merge the coupled ids and partition them into groups.

        Returns:
            The final id of each provisional id, and the prunable groups in final ids.
        """
        final_ids = _find_connected_components(self.id_count, self._merged_pairs)
        pinned = _build_id_mask(final_ids, self.pinned)
        splits = [[final_ids[part] for part in parts] for parts in self.even_splits]
        # Ids belong to one part if the same layers produce them and no split separates them.
        origins: list[list[int]] = [[] for _ in pinned]
        id_arrays = [final_ids[ids] for ids in self._allocated]
        id_arrays += [part for split in splits for part in split]
        for index, ids in enumerate(id_arrays):
            for channel_id in np.unique(ids).tolist():
                origins[channel_id].append(index)
        part_indices: dict[tuple[int, ...], int] = {}
        keys = ((int(is_pinned), *origin) for is_pinned, origin in zip(pinned, origins, strict=True))
        part_index_by_id = np.array([part_indices.setdefault(key, len(part_indices)) for key in keys])
        parts = [np.flatnonzero(part_index_by_id == part_index) for part_index in range(len(part_indices))]

        part_edges = []
        for split in splits:
            split_part_indices = np.unique(part_index_by_id[np.concatenate(split)])
            part_edges.append((split_part_indices[:-1], split_part_indices[1:]))
            # Equal counts can be guaranteed only if each section of the split is exactly one part.
            if any(
                not np.array_equal(np.sort(section), parts[part_index_by_id[section[0]]]) for section in split
            ):
                pinned[split[0]] = True
        parts_by_group: dict[int, list[ChannelIds]] = defaultdict(list)
        for part, group in zip(parts, _find_connected_components(len(parts), part_edges), strict=True):
            parts_by_group[group].append(part)
        shortcut_mask = _build_id_mask(final_ids, self.shortcuts)
        return final_ids, tuple(
            ChannelGroup(parts=tuple(members), shortcut=bool(shortcut_mask[np.concatenate(members)].any()))
            for members in parts_by_group.values()
            if not pinned[np.concatenate(members)].any()
        )


def _find_connected_components(node_count: int, edges: list[tuple[ChannelIds, ChannelIds]]) -> ChannelIds:
    """Return the component index of each node. Each edge entry is a pair of equal-length node arrays."""
    empty = np.empty(0, dtype=np.int64)
    first, second = (np.concatenate([empty, *(edge[end] for edge in edges)]) for end in (0, 1))
    graph = coo_array((np.ones(len(first)), (first, second)), shape=(node_count, node_count))
    return connected_components(graph, directed=False)[1].astype(np.int64)


def _build_id_mask(final_ids: ChannelIds, id_arrays: Iterable[ChannelIds]) -> np.ndarray:
    mask = np.zeros(final_ids.max() + 1, dtype=bool)
    for ids in id_arrays:
        mask[final_ids[ids]] = True
    return mask
