import onnx
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from ultralytics import YOLO
from ultralytics.nn.modules import ChannelAttention, Conv

from slimcore.config.stage_settings import PruneSettings
from slimcore.pruning.cost_models import estimate_latency_ms
from slimcore.pruning.graph.dependency_graph import PruningPlan
from slimcore.pruning.graph.tracer import trace_model
from slimcore.pruning.pruner import PruningContext, prune_model
from slimcore.results import LayerLatencyModel
from slimcore.yolo.activation import replace_activations_with_relu
from slimcore.yolo.checkpoint import compute_shape_digest, save_checkpoint
from slimcore.yolo.export import export_onnx


def list_activation_types(model):
    return {type(module.act) for module in model.modules() if hasattr(module, "act")} - {nn.Identity}


@pytest.mark.parametrize("name", ["yolov10n", "yolo11n-seg"])
def test_relu_survives_stock_loading_fusing_and_export(build_stock_model, tmp_path, name):
    checkpoint, image = build_stock_model(name), torch.rand(1, 3, 64, 64)
    module_count, digest = len(list(checkpoint.model.modules())), compute_shape_digest(checkpoint.model)
    replace_activations_with_relu(checkpoint.model)
    assert len(list(checkpoint.model.modules())) == module_count
    # Latencies are cached by this digest.
    assert compute_shape_digest(checkpoint.model) != digest
    assert list_activation_types(Conv(8, 8)) == {nn.SiLU}

    save_checkpoint(checkpoint, tmp_path / "model.pt")
    fused_model = YOLO(tmp_path / "model.pt").model.fuse(verbose=False)
    assert list_activation_types(fused_model) == {nn.ReLU}
    assert_close(fused_model(image)[0], checkpoint.model(image)[0], atol=0.05, rtol=0.01)
    export_onnx(checkpoint.model, tmp_path / "model.onnx", 64)
    operations = [node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node]
    # The one sigmoid computes the class scores.
    assert operations.count("Sigmoid") == 1
    assert operations.count("Relu") > 50


def test_replacement_preserves_gates_and_the_sources_of_a_numbered_activation():
    model = nn.Sequential(ChannelAttention(8), nn.Mish())
    model[1].i, model[1].f = 1, -1
    replace_activations_with_relu(model)
    assert isinstance(model[0].act, nn.Sigmoid)
    assert (type(model[1]), model[1].i, model[1].f) == (nn.ReLU, 1, -1)


@pytest.mark.parametrize("ratio", [0, 0.4])
def test_ratio_refers_to_the_latency_with_relu(trained_model_and_dataset, ratio):
    original, _ = trained_model_and_dataset
    latency_model = LayerLatencyModel(block=8, rates=(1e-3, 1e-8, 0, 0, 1e-5), error=0)

    def estimate_ms(model):
        graph = trace_model(model)
        plan = PruningPlan(graph.create_full_mask())
        return estimate_latency_ms(graph, plan, latency_model=latency_model, imgsz=64)

    settings = PruneSettings(ratio=ratio, measure="latency", activation="relu")
    pruned, report = prune_model(original, settings, PruningContext(latency_model=latency_model))
    assert (list_activation_types(pruned.model), list_activation_types(original.model)) == (
        {nn.ReLU},
        {nn.SiLU},
    )
    assert report.whole < 0.8 * estimate_ms(original.model)
    assert estimate_ms(pruned.model) == pytest.approx(report.whole * (1 - report.ratio_reached))
