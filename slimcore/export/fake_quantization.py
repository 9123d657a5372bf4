"""Simulates a runtime's INT8 rounding in a torch network, with a differentiable gate for each layer."""

import math

import torch
from torch import Tensor, nn

from slimcore.plugins import QuantizationScheme

_MIN_SCALE = 1e-12


class ActivationQuantizer:
    """Rounds a tensor to 8 bits over the range that it has observed."""

    def __init__(self, *, is_symmetric: bool) -> None:
        self._is_symmetric = is_symmetric
        self._low = self._high = 0.0

    def observe_range(self, tensor: Tensor) -> None:
        """Extend the range to include every value of `tensor`."""
        low, high = tensor.aminmax()
        self._low, self._high = min(self._low, float(low)), max(self._high, float(high))

    def quantize_tensor(self, tensor: Tensor) -> Tensor:
        """Return `tensor` after quantization and dequantization."""
        if self._is_symmetric:
            scale = max(-self._low / 127, self._high / 127, _MIN_SCALE)
            return torch.fake_quantize_per_tensor_affine(tensor, scale, 0, -127, 127)
        scale = max((self._high - self._low) / 255, _MIN_SCALE)
        return torch.fake_quantize_per_tensor_affine(tensor, scale, round(-self._low / scale), 0, 255)


class SimulatedLayer:
    """Adds the rounding errors of `scheme` to a layer of a fused network. It modifies `layer`.

    Attributes:
        is_observing: While set, the layer computes in floating point and records its activations' ranges.
        gate: The factor on the layer's rounding errors. Its value is 1, and its gradient is their effect.
        multiply_adds: The layer's cost for one image.
    """

    def __init__(self, layer: nn.Conv2d | nn.ConvTranspose2d | nn.Linear, scheme: QuantizationScheme) -> None:
        self.is_observing = True
        self.gate = torch.ones((), device=layer.weight.device, requires_grad=True)
        self.multiply_adds = 0
        self._weight = layer.weight.detach()
        self._weight_error = _quantize_weight(layer, scheme) - self._weight
        self._input_quantizer = ActivationQuantizer(is_symmetric=scheme.has_symmetric_activations)
        self._output_quantizer = ActivationQuantizer(is_symmetric=scheme.has_symmetric_activations)
        self._quantizes_output = "Conv" not in scheme.extra_options.get(
            "OpTypesToExcludeOutputQuantization", ()
        )
        # The weight becomes a plain attribute, which can be a function of `gate`.
        del layer.weight
        layer.register_forward_pre_hook(self._quantize_inputs)
        layer.register_forward_hook(self._quantize_output)

    def _quantize_inputs(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        layer.weight = self._weight if self.is_observing else self._weight + self.gate * self._weight_error
        return self._add_error(inputs[0], self._input_quantizer)

    def _quantize_output(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        positions = inputs[0] if isinstance(layer, nn.ConvTranspose2d) else output
        self.multiply_adds = self._weight.numel() * math.prod(positions.shape[2:])
        return self._add_error(output, self._output_quantizer) if self._quantizes_output else output

    def _add_error(self, tensor: Tensor, quantizer: ActivationQuantizer) -> Tensor:
        values = tensor.detach()
        if self.is_observing:
            quantizer.observe_range(values)
            return tensor
        return tensor + self.gate * (quantizer.quantize_tensor(values) - values)


def _quantize_weight(layer: nn.Conv2d | nn.ConvTranspose2d | nn.Linear, scheme: QuantizationScheme) -> Tensor:
    weight = layer.weight.detach()
    axis = 1 if isinstance(layer, nn.ConvTranspose2d) else 0
    limit = 64 if scheme.may_run_on_cpu else 127
    scales = (weight.transpose(0, axis).flatten(1).abs().amax(1) / limit).clamp(min=_MIN_SCALE)
    zero_points = torch.zeros_like(scales, dtype=torch.int32)
    return torch.fake_quantize_per_channel_affine(weight, scales, zero_points, axis, -limit, limit)
