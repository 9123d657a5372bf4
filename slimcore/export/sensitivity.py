"""Measures how much of a network's INT8 error each layer causes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from slimcore.export.fake_quantization import SimulatedLayer
from slimcore.latency import exclusive_lock
from slimcore.plugins import QuantizationScheme
from slimcore.yolo.checkpoint import Network
from slimcore.yolo.export import fuse_model
from slimcore.yolo.output_error import compute_output_error, compute_raw_outputs

MIN_ERROR_FRACTION = 0.02
"""A layer with less of the error is not worth the conversions before and after a floating-point layer."""


@dataclass(frozen=True, kw_only=True)
class LayerSensitivity:
    """One layer's share of the INT8 error, and of the cost."""

    name: str
    """The module's name in the fused network."""
    error_fraction: float
    flops_fraction: float


def measure_sensitivities(
    model: Network, scheme: QuantizationScheme, batches: Sequence[Tensor]
) -> list[LayerSensitivity]:
    """Attribute the error of the head's outputs to the layers, with one backward pass for each batch.

    The error is close to a quadratic form in the layers' gates, so its gradients sum to twice its value.

    Args:
        model: The network. It is not modified.
        scheme: The runtime's quantization scheme.
        batches: Images as the network receives them, on the device to compute on.

    Returns:
        The layers that add to the error, by descending error per FLOP.
    """
    fused_model = fuse_model(model).to(batches[0].device)
    modules = {
        name: module
        for name, module in fused_model.named_modules()
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d | nn.Linear) and ".dfl." not in name
    }
    if scheme.may_run_on_cpu:
        # The scheme always keeps the first layer in float32.
        del modules[next(iter(modules))]
    layers = {name: SimulatedLayer(module, scheme) for name, module in modules.items()}
    references = []
    for images in batches:
        exclusive_lock.yield_to_benchmark()
        references.append(compute_raw_outputs(fused_model, images))
    for layer in layers.values():
        layer.is_observing = False
    with torch.enable_grad():
        for images, reference in zip(batches, references, strict=True):
            exclusive_lock.yield_to_benchmark()
            compute_output_error(compute_raw_outputs(fused_model, images), reference).backward()

    errors = {name: float(layer.gate.grad) for name, layer in layers.items() if layer.gate.grad is not None}
    errors = {name: error for name, error in errors.items() if error > 0}
    total_error = sum(errors.values())
    total_multiply_adds = sum(layer.multiply_adds for layer in layers.values())
    sensitivities = [
        LayerSensitivity(
            name=name,
            error_fraction=error / total_error,
            flops_fraction=layers[name].multiply_adds / total_multiply_adds,
        )
        for name, error in errors.items()
    ]
    return sorted(sensitivities, key=lambda layer: -layer.error_fraction / layer.flops_fraction)


def select_float_layers(
    sensitivities: Sequence[LayerSensitivity], max_flops_fraction: float
) -> tuple[str, ...]:
    """Return the sorted names of the layers that remove the most error within `max_flops_fraction`.

    Args:
        sensitivities: The result of `measure_sensitivities`.
        max_flops_fraction: The limit on the selected layers' share of the FLOPs.
    """
    names, flops_fraction = [], 0.0
    for layer in sensitivities:
        is_worth_cost = layer.error_fraction >= max(MIN_ERROR_FRACTION, layer.flops_fraction)
        if is_worth_cost and flops_fraction + layer.flops_fraction <= max_flops_fraction:
            names.append(layer.name)
            flops_fraction += layer.flops_fraction
    return tuple(sorted(names))
