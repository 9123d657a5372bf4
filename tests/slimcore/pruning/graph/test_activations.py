import copy

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torchvision.ops import FrozenBatchNorm2d
from ultralytics.nn.modules import Conv

from slimcore.config.stage_settings import PruneSettings
from slimcore.errors import SlimError
from slimcore.pruning.graph.activations import is_elementwise_module, is_smooth
from slimcore.pruning.graph.tracer import trace_model
from slimcore.pruning.pruner import prune_model
from slimcore.yolo import checkpoint
from slimcore.yolo.export import export_onnx


class Swish(nn.Module):
    def __init__(self, channel_count):
        super().__init__()
        self.channel_count = channel_count
        self.beta = nn.Parameter(torch.rand(channel_count) + 0.5)

    def forward(self, x):
        return x * (x * self.beta.view(1, self.channel_count, 1, 1)).sigmoid()


class FunnelReLU(nn.Module):
    def __init__(self, channel_count):
        super().__init__()
        self.funnel = Conv(channel_count, channel_count, 1, g=channel_count, act=False)

    def forward(self, x):
        return torch.maximum(x, self.funnel(x))


class InlineMishConv(Conv):
    def forward(self, x):
        x = self.bn(self.conv(x))
        return torch.where(x > 0, x, x * functional.softplus(x).tanh()) + 0.5


class GroupGate(nn.Module):
    def forward(self, x):
        groups = x.view(len(x) * 4, -1, *x.shape[2:])
        return (groups * groups.mean(1, keepdim=True).sigmoid()).view(x.shape)


def create_prelu(channel_count):
    prelu = nn.PReLU(channel_count)
    prelu.weight.data.uniform_(0.1, 0.9)
    return prelu


def replace_activations(model, create_activation):
    for module in list(model.modules()):
        if isinstance(module, Conv):
            module.act = create_activation(module.conv.out_channels)
    model.eval()


@pytest.mark.parametrize(
    "create_activation",
    [
        lambda _: nn.PReLU(),
        lambda _: nn.SELU(),
        lambda _: nn.Softplus(),
        create_prelu,
        Swish,
        FunnelReLU,
        None,
    ],
    ids=["shared_prelu", "selu", "softplus", "prelu", "swish", "funnel", "inline"],
)
def test_pruning_constant_channels_preserves_outputs(build_stock_model, compute_outputs, create_activation):
    start = build_stock_model("yolov8n-cls")
    layer = start.model.model[6].cv2
    if create_activation:
        replace_activations(start.model, create_activation)
    else:
        layer.__class__ = InlineMishConv
    graph = trace_model(start.model)
    assert graph.pinned_modules == ()
    assert prune_model(start, PruneSettings(ratio=0.5))[1].ratio_reached == pytest.approx(0.5, abs=0.02)

    # Without padding, a constant channel can be folded exactly into the convolution that reads it.
    start.model.model[7].conv.padding = (0, 0)
    start.model.model[7].conv.kernel_size = (1, 1)
    start.model.model[7].conv.weight.data = start.model.model[7].conv.weight.data[..., :1, :1].clone()
    for norm in layer.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.weight.data[::2] = 0
    norm_channel_count = sum(len(norm.channels) for norm in graph.norms)
    removed_count = sum(len(norm.channels) for norm in graph.norms if norm.name.startswith("model.6.cv2")) / 2
    settings = PruneSettings(ratio=removed_count / norm_channel_count, measure="channels")
    pruned, _ = prune_model(start, settings)
    assert pruned.model.model[6].cv2.conv.out_channels == 64
    assert_close(compute_outputs(pruned.model), compute_outputs(start.model), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "module",
    [nn.Softmax(1), nn.GLU(1), nn.ChannelShuffle(2), nn.GroupNorm(2, 16), nn.MaxPool2d(3, 1, 1), GroupGate()],
)
def test_modules_that_combine_elements_are_not_elementwise(module):
    assert not is_elementwise_module(module, 16)


def test_only_curved_activations_are_smooth():
    assert all(is_smooth(cls(), 8) for cls in (nn.SiLU, nn.GELU, nn.Mish, nn.Hardswish, nn.ELU))
    assert not any(is_smooth(cls(), 8) for cls in (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.Hardtanh, nn.Identity))


def test_error_names_the_operation_that_blocks_pruning(build_stock_model):
    start, softmax = build_stock_model("yolov8n-cls"), nn.Softmax(1)
    replace_activations(start.model, lambda _: softmax)
    assert trace_model(start.model).pinned_modules == ("model.0.act",)
    with pytest.raises(SlimError, match=r"model\.0\.act \(Softmax calls softmax\)"):
        prune_model(start, PruneSettings())


@pytest.mark.parametrize("create_activation", [create_prelu, lambda _: GroupGate()], ids=["prelu", "gate"])
def test_export_preserves_an_activation_that_cannot_be_split(build_stock_model, tmp_path, create_activation):
    model = build_stock_model("yolov8n-cls").model
    model.model[2].cv1.act = create_activation(32)
    export_onnx(model, tmp_path / "model.onnx", 64)
    images = torch.rand(1, 3, 64, 64)
    [actual] = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": images.numpy()})
    np.testing.assert_allclose(actual, model(images)[0].detach(), atol=1e-4)


@pytest.mark.parametrize(
    "create_norm",
    [
        lambda norm: nn.SyncBatchNorm(norm.num_features, norm.eps),
        lambda norm: nn.BatchNorm2d(norm.num_features, norm.eps, affine=False),
        lambda norm: FrozenBatchNorm2d(norm.num_features, norm.eps),
    ],
    ids=["synchronized", "non_affine", "frozen"],
)
def test_batch_norm_variants_are_pruned(build_stock_model, compute_outputs, tmp_path, create_norm):
    model = build_stock_model("yolov8n-cls").model
    for module in list(model.modules()):
        if isinstance(module, Conv):
            variant = create_norm(module.bn)
            variant.load_state_dict(module.bn.state_dict(), strict=False)
            module.bn = variant
    torch.save({"model": model.eval()}, tmp_path / "model.pt")
    loaded = checkpoint.load_checkpoint(tmp_path / "model.pt")
    assert_close(compute_outputs(loaded.model), compute_outputs(copy.deepcopy(model)))
    assert prune_model(loaded, PruneSettings(ratio=0.5))[1].ratio_reached == pytest.approx(0.5, abs=0.02)
