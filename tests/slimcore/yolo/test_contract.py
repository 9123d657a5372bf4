"""Fast checks of the assumptions that `slimcore.yolo` makes about Ultralytics' internals."""

import copy
import json
from pathlib import Path

import pytest
import torch
from torch import nn
from ultralytics import utils
from ultralytics.nn.modules import Conv, Detect
from ultralytics.utils import checks, downloads

from slimcore import offline
from slimcore.yolo import blocks, environment, topology
from slimcore.yolo.export import fuse_model
from slimcore.yolo.export_optimization import optimize_for_export
from slimcore.yolo.layers import get_layer_name, list_layers, strip_conv_suffix
from slimcore.yolo.weights import unfreeze_parameters

MODEL_NAMES = ["yolov9t", "yolov10n", "yolo11n-obb", "yolo26n-seg", "yolo26n-pose"]


@pytest.fixture(scope="module", params=MODEL_NAMES)
def shared_model(request, build_stock_model):
    """A network that tests must not modify."""
    return build_stock_model(request.param).model


def create_images(model):
    return torch.rand(blocks.create_probe_image(model).shape, generator=torch.Generator().manual_seed(0))


def test_stock_reads_settings_from_slimsweep_cache_directory():
    assert utils.USER_CONFIG_DIR.parent == offline.get_cache_directory()
    assert (utils.ONLINE, utils.AUTOINSTALL) == (False, False)


def test_read_datasets_directory_reads_a_stock_settings_file(tmp_path):
    settings_path = tmp_path / Path(utils.SETTINGS_FILE).relative_to(utils.USER_CONFIG_DIR.parent)
    settings_path.parent.mkdir()
    utils.SettingsManager(settings_path).update(datasets_dir=str(tmp_path / "custom"))
    assert environment.read_datasets_directory(tmp_path) == tmp_path / "custom"

    settings_path.write_text(json.dumps([]))
    assert environment.read_datasets_directory(tmp_path) == Path("datasets").resolve()


@pytest.mark.parametrize("name", environment.FONT_NAMES)
def test_stock_finds_the_installed_fonts_without_a_request(name, monkeypatch):
    for function_name in ("is_url", "safe_download"):
        monkeypatch.setattr(downloads, function_name, lambda *_, **__: pytest.fail("Requested a font."))
    assert checks.check_font(name) == utils.USER_CONFIG_DIR / name


def test_find_stock_dataset_matches_stock_lookup():
    expected = Path(checks.check_file("DOTAv1.yaml", download=False))
    assert environment.find_stock_dataset("DOTAv1.yaml") == expected
    assert environment.find_stock_dataset("DOTAv1") == expected
    assert environment.find_stock_dataset("missing") is None


def test_layer_names_match_stock_module_names(shared_model):
    layers = list_layers(shared_model)
    for index, layer in enumerate(layers):
        assert shared_model.get_submodule(get_layer_name(index)) is layer
        assert layer.i == index
    assert isinstance(layers[-1], Detect)
    assert blocks.get_head_name(shared_model) == get_layer_name(len(layers) - 1)

    names = {module: name for name, module in shared_model.named_modules()}
    conv_blocks = [module for module in names if isinstance(module, Conv)]
    assert conv_blocks
    for block in conv_blocks:
        assert strip_conv_suffix(names[block.conv]) == names[block]


def test_sources_reproduce_stock_forward_pass(shared_model):
    outputs = {-1: create_images(shared_model)}
    with torch.no_grad():
        for index, layer in enumerate(list_layers(shared_model)):
            inputs = [outputs[source] for source in topology.get_source_layers(shared_model, index)]
            outputs[index] = layer(inputs[0] if isinstance(layer.f, int) else inputs)
        torch.testing.assert_close(outputs[index][0], shared_model(outputs[-1])[0])


def test_level_strides_match_head_inputs(shared_model):
    images = create_images(shared_model)
    with blocks.enable_all_branches(shared_model):
        outputs = shared_model(images)
    features = outputs.get("one2many", outputs)["feats"]
    assert topology.get_level_strides(shared_model) == [
        images.shape[-1] // item.shape[-1] for item in features
    ]


def test_training_only_modules_are_the_convolutions_that_fusing_removes(shared_model):
    training_only = blocks.find_training_only_modules(shared_model)
    convolutions = [module for module in shared_model.modules() if isinstance(module, nn.Conv2d)]
    fused_model = fuse_model(shared_model)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in fused_model.modules())
    fused_count = sum(isinstance(module, nn.Conv2d) for module in fused_model.modules())
    assert fused_count == sum(module not in training_only for module in convolutions)


def test_fusing_and_export_rewrites_preserve_stock_predictions(shared_model):
    model = copy.deepcopy(shared_model).double()
    images = create_images(model).double()
    fused_model = fuse_model(model)
    optimize_for_export(fused_model)
    with torch.no_grad():
        torch.testing.assert_close(fused_model(images)[0], model(images)[0], rtol=1e-3, atol=1e-3)


def test_unfreeze_matches_a_new_stock_network(shared_model):
    model = copy.deepcopy(shared_model).requires_grad_(False)
    unfreeze_parameters(model)
    expected = {name: parameter.requires_grad for name, parameter in shared_model.named_parameters()}
    assert {name: parameter.requires_grad for name, parameter in model.named_parameters()} == expected
