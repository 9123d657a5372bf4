"""Task-aligned assignment of anchors to objects (Feng et al., 2021), as fixed-size lists of slots."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

MAX_CHUNK_ELEMENTS = 1 << 24
"""Bounds the object × anchor tables, so that a crowded batch uses more kernel launches, not more memory."""

OverlapFunction = Callable[[slice, Tensor], Tensor]
"""Maps a slice of the objects and their candidate mask to their overlap with each anchor's prediction."""


@dataclass(frozen=True, kw_only=True)
class PaddedObjects:
    """The objects of a batch, in image order and followed by padding."""

    image_indices: Tensor
    classes: Tensor
    boxes: Tensor
    """In pixels: corners, or center, size and angle."""
    is_valid: Tensor


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """`topk` slots for each object. Every foreground anchor of the batch is in exactly one slot."""

    image_indices: Tensor
    anchor_indices: Tensor
    object_indices: Tensor
    is_foreground: Tensor
    weights: Tensor
    """The anchor's target score, or 0 in a background slot."""


def select_class_scores(logits: Tensor, image_indices: Tensor, classes: Tensor) -> Tensor:
    """Return every anchor's predicted probability of each object's class."""
    rows = image_indices * logits.shape[1] + classes
    return logits.flatten(0, 1).index_select(0, rows).float().sigmoid()


@torch.no_grad()
def assign_anchors(
    assigner: Any,
    objects: PaddedObjects,
    logits: Tensor,
    anchors: tuple[Tensor, Tensor],
    compute_overlaps: OverlapFunction,
    elements_per_object: int,
) -> Assignment:
    """Assign anchors as the stock `assigner` does.

    Args:
        assigner: Supplies the hyperparameters and the candidate rule.
        objects: The padded labels.
        logits: Class logits of shape (batch, classes, anchors).
        anchors: The anchors' centers in grid cells, and their strides.
        compute_overlaps: The task's overlap measure.
        elements_per_object: The size of the largest table that `compute_overlaps` needs for one object.
    """
    (image_count, _, anchor_count), object_count = logits.shape, len(objects.classes)
    points, strides = anchors
    assigner.anc_strides = strides.view(-1)
    object_indices = torch.arange(object_count, device=logits.device)
    # A key has an overlap's bits above a descending object index. Its maximum over an image's objects is
    # then the anchor's best overlap together with the first object that has it.
    best_keys = logits.new_zeros(image_count, anchor_count, dtype=torch.int64)
    chunk_size, chunks = max(1, MAX_CHUNK_ELEMENTS // elements_per_object), []
    for start in range(0, object_count, chunk_size):
        rows = slice(start, start + chunk_size)
        images, is_valid = objects.image_indices[rows], objects.is_valid[rows, None]
        candidates = assigner.select_candidates_in_gts(
            points * strides, objects.boxes[None, rows], is_valid[None]
        )
        is_candidate = candidates[0] & is_valid
        overlaps = torch.where(is_candidate, compute_overlaps(rows, is_candidate), 0)
        scores = select_class_scores(logits, images, objects.classes[rows])
        top = (scores.pow(assigner.alpha) * overlaps.pow(assigner.beta)).topk(assigner.topk).indices
        chunks.append((top, is_candidate.gather(1, top), overlaps.gather(1, top)))
        keys = (overlaps.view(torch.int32).long() << 32) + (object_count - object_indices[rows, None])
        best_keys.scatter_reduce_(0, images[:, None].expand_as(keys), keys, "amax")
    anchor_indices, is_claimed, overlaps = (torch.cat(parts).flatten() for parts in zip(*chunks, strict=True))

    owners = object_indices[:, None].expand(-1, assigner.topk).flatten()
    image_indices = objects.image_indices[owners]
    positions = image_indices * anchor_count + anchor_indices
    claim_counts = torch.zeros_like(best_keys).flatten().index_add_(0, positions, is_claimed.long())
    is_contested, keys = claim_counts[positions] > 1, best_keys.take(positions)
    owners = torch.where(is_contested, object_count - (keys & 0xFFFFFFFF), owners)
    overlaps = torch.where(is_contested, (keys >> 32).int().view(torch.float32), overlaps)
    is_foreground = _select_first_in_group(is_claimed, positions, best_keys.numel())

    scores = logits[image_indices, objects.classes[owners], anchor_indices].float().sigmoid()
    metrics = torch.where(is_foreground, scores.pow(assigner.alpha) * overlaps.pow(assigner.beta), 0)
    best_metrics = _compute_group_maxima(metrics, owners, object_count)
    if assigner.topk2 != assigner.topk:
        is_foreground = _select_first_in_group(
            (metrics == best_metrics) & (metrics > 0), owners, object_count
        )
    best_overlaps = _compute_group_maxima(overlaps * is_foreground, owners, object_count)
    return Assignment(
        image_indices=image_indices,
        anchor_indices=anchor_indices,
        object_indices=owners,
        is_foreground=is_foreground,
        weights=metrics * is_foreground * best_overlaps / (best_metrics + assigner.eps),
    )


def _select_first_in_group(mask: Tensor, groups: Tensor, group_count: int) -> Tensor:
    """Clear all but the first true entry of `mask` in each group."""
    priorities = torch.arange(len(mask), 0, -1, device=mask.device) * mask
    return mask & (priorities == _compute_group_maxima(priorities, groups, group_count))


def _compute_group_maxima(values: Tensor, groups: Tensor, group_count: int) -> Tensor:
    """Return, for each of the non-negative `values`, the maximum of its group."""
    return values.new_zeros(group_count).scatter_reduce_(0, groups, values, "amax")[groups]
