"""Probe models: short sequences of convolutions, built directly as ONNX."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper, save

from slimcore.export.float_layers import INNER_LAYERS_KEY
from slimcore.results import LayerLatencyModel

_LAYER_COUNT = 4


@dataclass(frozen=True, kw_only=True)
class ProbeModel:
    """A sequence of convolutions with one kernel size and one activation."""

    input_size: int
    kernel: int
    widths: tuple[int, int]
    """The layers alternate between these two channel counts."""
    depthwise: bool
    silu: bool

    def list_layer_widths(self) -> list[tuple[int, int]]:
        """Return the input and output channel counts of each layer."""
        return [self.widths, self.widths[::-1]] * (_LAYER_COUNT // 2)

    def compute_features(self, block_size: int) -> np.ndarray:
        """Return the summed features of the layers, followed by those of call overhead and input copying."""
        area = self.input_size**2
        smooth_positions = area if self.silu else 0
        layers = [
            LayerLatencyModel.compute_features(
                block_size, area * self.kernel**2, smooth_positions, *pair, depthwise=self.depthwise
            )
            for pair in self.list_layer_widths()
        ]
        return np.array([*np.sum(layers, axis=0), 1, area * self.widths[0]])

    def write_onnx(self, path: Path) -> Path:
        """Write the model with seeded random weights, and return `path`."""
        generator = np.random.default_rng(0)
        nodes, weights, tensor_name = [], [], "images"
        for index, (input_count, output_count) in enumerate(self.list_layer_widths()):
            groups = input_count if self.depthwise else 1
            shape = (output_count, input_count // groups, self.kernel, self.kernel)
            values = generator.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32)
            weight, bias, conv, gate, output = (
                f"{name}{index}" for name in ("w", "b", "conv", "gate", "out")
            )
            weights.append(numpy_helper.from_array(values, weight))
            weights.append(numpy_helper.from_array(np.full(output_count, 0.1, np.float32), bias))
            pads = [self.kernel // 2] * 4
            nodes.append(
                helper.make_node("Conv", [tensor_name, weight, bias], [conv], pads=pads, group=groups)
            )
            if self.silu:
                nodes.append(helper.make_node("Sigmoid", [conv], [gate]))
                nodes.append(helper.make_node("Mul", [conv, gate], [output]))
            else:
                nodes.append(helper.make_node("Relu", [conv], [output]))
            tensor_name = output
        io_shape = [1, self.widths[0], self.input_size, self.input_size]
        input_info = helper.make_tensor_value_info("images", TensorProto.FLOAT, io_shape)
        output_info = helper.make_tensor_value_info(tensor_name, TensorProto.FLOAT, io_shape)
        graph = helper.make_graph(nodes, "probe", [input_info], [output_info], weights)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        # Every layer is then converted to the target's precision.
        helper.set_model_props(model, {INNER_LAYERS_KEY: "true"})
        save(model, path)
        return path
