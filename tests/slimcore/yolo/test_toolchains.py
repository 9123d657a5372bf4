"""Each profile against Ultralytics' exporter, which runs up to the step that requires a vendor's package."""

import copy
import sys
from unittest.mock import MagicMock

import onnx
import pytest
import torch
from ultralytics import YOLO
from ultralytics.engine import exporter
from ultralytics.utils.export import imx

import slimsweep
from slimcore.config.stage_settings import PruneSettings
from slimcore.errors import SlimError
from slimcore.profiles import PROFILES
from slimcore.pruning.graph.tracer import trace_model
from slimcore.pruning.pruner import prune_model
from slimcore.pruning.transforms.level_removal import remove_detection_heads
from slimcore.pruning.transforms.removal import remove_blocks
from slimcore.yolo.checkpoint import load_checkpoint, save_checkpoint
from slimcore.yolo.export import export_onnx
from slimcore.yolo.toolchains import describe_unsupported_architecture


class CompilerReached(Exception):
    """The exporter has passed its checks and its dry run. The argument is the exporter."""


def raise_compiler_reached(self, *args, **kwargs):
    raise CompilerReached(self)


@pytest.fixture
def run_exporter(monkeypatch, tmp_path):
    """A function that runs the stock exporter on a checkpoint, and returns it just before it compiles."""
    for name in ("export_rknn", "export_hailo", "export_imx", "export_saved_model"):
        monkeypatch.setattr(exporter.Exporter, name, raise_compiler_reached)

    def run_exporter(checkpoint, export_format):
        save_checkpoint(checkpoint, tmp_path / "model.pt")
        with pytest.raises(CompilerReached) as reached:
            YOLO(tmp_path / "model.pt").export(format=export_format, imgsz=64, device="cpu")
        return reached.value.args[0]

    return run_exporter


@pytest.fixture
def run_imx_check(run_exporter, monkeypatch, tmp_path):
    """A function that runs the module count check of `torch2imx`, with Java and Sony's packages mocked."""

    def run_imx_check(checkpoint):
        model = run_exporter(checkpoint, "imx").model
        toolkit = MagicMock(__version__="0")
        toolkit.core.CoreConfig.side_effect = CompilerReached
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "model_compression_toolkit", toolkit)
            patch.setitem(sys.modules, "edgemdt_tpc", MagicMock())
            patch.setattr(imx, "check_requirements", MagicMock())
            patch.setattr(imx, "subprocess", MagicMock(**{"run.return_value.stdout": b"openjdk 21"}))
            with pytest.raises(CompilerReached):
                imx.torch2imx(model, str(tmp_path / "imx"), conf=0.25, iou=0.7, max_det=10, dataset=[])

    return run_imx_check


@pytest.fixture(scope="module")
def pruned_without_blocks(build_stock_model):
    """What `rknn`, `hailo` and `coral` allow: ReLU, fewer channels, and fewer blocks, also in the head."""
    checkpoint = build_stock_model("yolov8n")
    blocks = trace_model(checkpoint.model).blocks
    head_blocks = [block for block in blocks if block.name.startswith("model.22.")]
    assert head_blocks
    remove_blocks(checkpoint.model, (*(block for block in blocks if block.is_bottleneck), *head_blocks))
    return prune_model(checkpoint, PruneSettings(ratio=0.8, activation="relu"))[0]


@pytest.mark.parametrize(
    ("profile", "export_format"), [("rknn", "rknn"), ("hailo", "hailo"), ("coral", "edgetpu")]
)
def test_exporter_accepts_pruned_model_with_three_levels(
    pruned_without_blocks, run_exporter, profile, export_format
):
    stock_exporter = run_exporter(pruned_without_blocks, export_format)
    assert stock_exporter.model.model[-1].stride.tolist() == [8, 16, 32]
    assert stock_exporter.output_shape == (1, 6, 84)
    assert describe_unsupported_architecture(pruned_without_blocks, profile) is None


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_pruned_head_keeps_the_end_nodes_and_box_bins_that_hailo_requires(
    pruned_without_blocks, run_exporter, tmp_path
):
    stock_exporter = run_exporter(pruned_without_blocks, "hailo")
    torch.onnx.export(stock_exporter.model, (stock_exporter.im,), tmp_path / "stock.onnx", dynamo=False)
    export_onnx(pruned_without_blocks.model, tmp_path / "slimsweep.onnx", 64)
    for file_name in ("stock.onnx", "slimsweep.onnx"):
        graph = onnx.load(tmp_path / file_name).graph
        shapes = {weight.name: weight.dims for weight in graph.initializer}
        nodes = {node.name: node for node in graph.node}
        for level in range(3):
            for branch, channel_count in ((f"cv2.{level}", 4 * 16), (f"cv3.{level}", 2)):
                assert shapes[nodes[f"/model.22/{branch}/{branch}.2/Conv"].input[1]][0] == channel_count


@pytest.mark.parametrize("name", ["yolov8n", "yolo11n"])
def test_imx_check_accepts_the_output_of_prune_with_its_profile(
    build_stock_model, run_imx_check, tmp_path, name
):
    save_checkpoint(build_stock_model(name), tmp_path / "base.pt")
    report = slimsweep.prune(
        tmp_path / "base.pt", tmp_path / "pruned.pt", profile="imx500", ratio=0.7, activation="relu"
    )
    assert report.ratio_reached > 0.6
    assert PROFILES["imx500"].describe_violation(report) is None
    pruned = load_checkpoint(tmp_path / "pruned.pt")
    run_imx_check(pruned)
    assert describe_unsupported_architecture(pruned, "imx500") is None


def test_imx_check_rejects_what_its_profile_forbids(build_stock_model, pruned_without_blocks, run_imx_check):
    without_level = build_stock_model("yolov8n")
    remove_detection_heads(without_level.model, ("P3", "P4"))
    for checkpoint in (without_level, pruned_without_blocks):
        with pytest.raises(ValueError, match="only supported for YOLOv8n and YOLO11n"):
            run_imx_check(checkpoint)
        assert "modules when fused" in describe_unsupported_architecture(checkpoint, "imx500")


@pytest.mark.parametrize(("yaml_file", "is_accepted"), [("", True), ("custom.yaml", False)])
def test_hailo_warning_agrees_with_exporter_on_the_family(
    pruned_without_blocks, run_exporter, yaml_file, is_accepted
):
    checkpoint = copy.deepcopy(pruned_without_blocks)
    checkpoint.model.yaml["yaml_file"] = yaml_file
    warning = describe_unsupported_architecture(checkpoint, "hailo")
    if is_accepted:
        run_exporter(checkpoint, "hailo")
        assert warning is None
    else:
        with pytest.raises(ValueError, match="Hailo export currently supports"):
            run_exporter(checkpoint, "hailo")
        assert "requires a YAML that identifies it" in warning


def test_prune_warns_about_a_base_model_without_the_standard_levels(
    trained_checkpoint_path, tmp_path, caplog
):
    slimsweep.prune(trained_checkpoint_path, tmp_path / "pruned.pt", profile="coral", ratio=0)
    assert "does not meet `profile: coral`: its head has the strides [8, 16]" in caplog.text


@pytest.mark.parametrize(
    ("profile", "settings"), [("rknn", {"levels": "heads"}), ("imx500", {"mode": "layers"})]
)
def test_prune_rejects_a_setting_that_contradicts_its_profile(tmp_path, profile, settings):
    with pytest.raises(SlimError, match=f"contradicts `profile: {profile}`"):
        slimsweep.prune(tmp_path / "missing.pt", tmp_path / "pruned.pt", profile=profile, **settings)


def test_latency_checks_the_model_against_its_profile(trained_checkpoint_path, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("slimcore.latency.client.BENCHMARK_DURATION_S", 0.05)
    checkpoint = load_checkpoint(trained_checkpoint_path)
    assert slimsweep.latency(trained_checkpoint_path, profile="imx500").median_ms > 0
    assert caplog.text.count("does not meet `profile: imx500`") == 1

    export_onnx(checkpoint.model, tmp_path / "model.onnx", 64)
    with pytest.raises(SlimError, match=r"profile=rknn.*model\.onnx is an export"):
        slimsweep.latency(tmp_path / "model.onnx", profile="rknn")
