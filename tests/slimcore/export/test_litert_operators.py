"""Each translation from ONNX to LiteRT, compared with torch."""

import io
import warnings

import numpy as np
import onnx
import onnxslim
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from torch import nn

from slimcore.errors import SlimError
from slimcore.export.float_layers import INNER_LAYERS_KEY
from slimcore.export.litert.translator import translate_model
from slimcore.export.precision import quantize_to_int8
from slimcore.plugins import RUNTIMES
from slimcore.yolo.export import ONNX_OPSET

IMAGE = np.random.default_rng(0).normal(0, 3, (1, 4, 9, 12)).astype(np.float32)
"""Its height is odd and its width even, as padding at stride 2 depends on that."""


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def create_dead_channel_conv():
    """Its biases overflow int32, unless the weights' scales allow for them."""
    conv = nn.Conv2d(4, 4, 1)
    conv.weight.data[0], conv.weight.data[1], conv.bias.data[:2] = 0, 1e-10, 3
    return conv


LAYERS = {
    "strided conv": lambda: nn.Conv2d(4, 6, 3, 2, 1),
    "6x6 stem": lambda: nn.Conv2d(4, 6, 6, 2, 2),
    "asymmetric conv": lambda: nn.Conv2d(4, 6, (1, 3), (2, 1), (0, 1), bias=False),
    "dilated conv": lambda: nn.Conv2d(4, 6, 3, padding=2, dilation=2),
    "grouped conv": lambda: nn.Conv2d(4, 6, 3, padding=1, groups=2),
    "depthwise conv": lambda: nn.Conv2d(4, 8, 5, padding=2, groups=4),
    "dead channels": create_dead_channel_conv,
    "transposed conv": lambda: nn.ConvTranspose2d(4, 6, 2, 2),
    "linear": lambda: nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)),
    "max pool": lambda: nn.MaxPool2d(5, 1, 2),
    "padded max pool": lambda: nn.Sequential(nn.ZeroPad2d((0, 1, 0, 2)), nn.MaxPool2d(2, 1)),
    "average pool": lambda: nn.AvgPool2d(2, 1),
    "upsample": lambda: nn.Upsample(scale_factor=2),
    "silu": nn.SiLU,
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "leaky relu": lambda: nn.LeakyReLU(0.1),
    "prelu": lambda: nn.PReLU(4),
    "hardswish": nn.Hardswish,
    "tanh": nn.Tanh,
    "channel softmax": lambda: nn.Softmax(1),
    "per-channel constant": lambda: Function(lambda x: x * torch.arange(4.0).view(4, 1, 1) - 2),
    "concat": lambda: Function(lambda x: torch.cat([x, x + x, x.sigmoid()], 1)),
    "concat along width": lambda: Function(lambda x: torch.cat([x.cos(), x.sin()], -1)),
    "split": lambda: Function(lambda x: torch.sub(*x.split(2, 1))),
    "strided slice": lambda: Function(lambda x: x[:, 1:, 1::2, :-3]),
    "transpose": lambda: Function(lambda x: x.permute(0, 3, 1, 2)),
    "matmul": lambda: Function(lambda x: x.flatten(2) @ x.flatten(2).transpose(1, 2)),
    "maximum": lambda: Function(lambda x: x - x.amax(1, keepdim=True)),
}


def export_layer(create_layer, opset=ONNX_OPSET):
    """Return an ONNX model and its output for `IMAGE`. A convolution first puts the operand in NHWC."""
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(4, 4, 1), create_layer()).eval().requires_grad_(False)
    image, buffer = torch.from_numpy(IMAGE), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, (image,), buffer, opset_version=opset, dynamo=False)
    model = onnxslim.slim(onnx.load_from_string(buffer.getvalue()))
    onnx.helper.set_model_props(model, {INNER_LAYERS_KEY: "true"})
    return model, network(image).numpy()


def run_flatbuffer(content, resolver):
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=resolver)
    runner = interpreter.get_signature_runner()
    [output] = runner(**dict.fromkeys(runner.get_input_details(), IMAGE)).values()
    return output


@pytest.mark.parametrize("name", LAYERS)
def test_translation_matches_torch_with_and_without_xnnpack(name):
    model, expected = export_layer(LAYERS[name])
    float_content = translate_model(model)
    int8_content = translate_model(quantize_to_int8(model, RUNTIMES["litert"].quantization, [IMAGE]))
    scale = np.abs(expected).max()
    for resolver in (OpResolverType.BUILTIN, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES):
        np.testing.assert_allclose(run_flatbuffer(float_content, resolver), expected, atol=1e-5 * scale)
        np.testing.assert_allclose(run_flatbuffer(int8_content, resolver), expected, atol=0.06 * scale)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.GELU(), "Erf|Gelu"),
        (nn.Hardtanh(), "Clip with min=-1"),
        (nn.Upsample(scale_factor=2, mode="bilinear"), "Resize with mode=linear"),
        (nn.MaxPool2d(3, 2, 1), "MaxPool with pads"),
        (nn.AvgPool2d(3, 1, 1), "AveragePool with pads"),
        (nn.ReflectionPad2d(1), "Pad with mode"),
        (nn.ConvTranspose2d(4, 4, 4, 2, 1), "ConvTranspose with pads"),
    ],
)
def test_node_without_an_exact_translation_is_rejected(layer, message):
    with pytest.raises(SlimError, match=f"Cannot convert ({message})"):
        translate_model(export_layer(lambda: layer)[0])


def test_old_opset_is_rejected():
    with pytest.raises(SlimError, match="opset 13 or newer, got 12"):
        translate_model(export_layer(nn.ReLU, opset=12)[0])
