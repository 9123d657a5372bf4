"""The difference between two networks' raw head outputs, for any task."""

from typing import Any

import torch
from torch import Tensor

from slimcore.yolo.checkpoint import Network

RawOutputs = dict[str, Tensor]
_MIN_VARIANCE = 1e-12


def compute_raw_outputs(fused_model: Network, images: Tensor) -> RawOutputs:
    """Return the outputs of the head's branches before decoding, each as (batch, channels, positions)."""
    outputs: Any = fused_model(images)[1]
    if isinstance(outputs, Tensor):
        return {"classes": outputs[..., None]}
    branches = outputs.get("one2many", outputs)
    return {name: output.flatten(2) for name, output in branches.items() if isinstance(output, Tensor)}


def compute_output_error(outputs: RawOutputs, reference: RawOutputs) -> Tensor:
    """Return the sum over the branches of the mean squared error divided by the variance of `reference`.

    Anchors are weighted by the confidence of `reference`, since only those on objects affect a metric.
    """
    errors = []
    for name, expected in reference.items():
        weights = torch.ones_like(expected[:, :1])
        if "scores" in reference and name != "proto":
            weights = reference["scores"].amax(1, keepdim=True).sigmoid()
        weights = weights / (weights.sum() * expected.shape[1])
        variance = (weights * (expected - (weights * expected).sum()).square()).sum()
        errors.append((weights * (outputs[name] - expected).square()).sum() / (variance + _MIN_VARIANCE))
    return torch.stack(errors).sum()
