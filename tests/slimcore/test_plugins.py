"""Criteria, schedules and runtimes from the distribution in tests/plugin_package."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from slimcore.config.stage_settings import PruneSettings, SparseSettings
from slimcore.errors import SlimError
from slimcore.export.exported_model import ExportedModel
from slimcore.export.formats import ExportFormat
from slimcore.latency import client
from slimcore.latency.client import TargetClient
from slimcore.latency.target import Target
from slimcore.plugins import CRITERIA, RUNTIMES, SCHEDULES
from slimcore.pruning.pruner import analyze_prunable_channels, prune_model
from slimcore.training.sparsity import SparsityPenalty
from slimcore.yolo.export import export_onnx
from sweeps.config.schema import read_settings
from sweeps.config.settings_reference import render_settings_reference
from sweeps.pipeline.cache_keys import compute_cache_keys
from sweeps.pipeline.stages import PruningStepStage

PLUGIN_PACKAGE = Path(__file__).parents[1] / "plugin_package"


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """Put a copy of the example distribution on this process's import path."""

    def install(name="example-plugin", version="1.0", entry_points=None):
        directory = shutil.copytree(PLUGIN_PACKAGE, tmp_path / f"{name}-{version}")
        [dist_info] = directory.glob("*.dist-info")
        dist_info = dist_info.rename(directory / f"{name.replace('-', '_')}-{version}.dist-info")
        (dist_info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        if entry_points:
            (dist_info / "entry_points.txt").write_text(entry_points)
        monkeypatch.syspath_prepend(directory)

    return install


def read_sweep_settings(overrides):
    return read_settings(None, {"model": "model.pt", "data": "data.yaml"} | overrides)


def test_plugin_criterion_selects_by_its_own_scores(install_plugin, build_stock_model):
    install_plugin()
    checkpoint = build_stock_model("yolov8n")
    layer = checkpoint.model.model[1]
    layer.conv.weight.data[[3, 9]] = 0
    layer.bn.weight.data[[3, 9]] = 5
    channel_count = analyze_prunable_channels(checkpoint.model, PruneSettings())[1].channel_count
    settings = PruneSettings(criterion="filter_l2", measure="channels", ratio=2 / channel_count, align=1)
    pruned, report = prune_model(checkpoint, settings)
    assert {change.name: change.after for change in report.layers if change.after < change.before} == {
        "model.1": 30
    }
    assert pruned.model.model[1].bn.weight.max() < 5


@pytest.mark.parametrize(
    ("scores", "message"), [(torch.ones(3), "have shape"), (-torch.ones(16), "finite and non-negative")]
)
def test_invalid_scores_are_rejected(build_stock_model, monkeypatch, scores, message):
    criterion = type(CRITERIA["gamma"])(lambda convolution, batch_norm: scores)
    monkeypatch.setattr("slimcore.pruning.selection.threshold.GAMMA_CRITERION", criterion)
    with pytest.raises(SlimError, match=f"model.0.bn .*{message}"):
        prune_model(build_stock_model("yolov8n"), PruneSettings())


def test_plugin_schedule_scales_the_penalty(install_plugin):
    install_plugin()
    model = nn.Sequential(nn.BatchNorm2d(2))
    penalty = SparsityPenalty(
        model, {"0": np.ones(2, bool)}, sparsity=0.4, schedule="quadratic", beta_factor=0
    )
    penalty.set_progress(0.5)
    penalty.add_to_gradients()
    assert model[0].weight.grad.tolist() == pytest.approx([0.1, 0.1])


def test_plugin_runtime_measures_and_releases_on_a_target_without_the_plugin(
    install_plugin, trained_model_and_dataset, tmp_path, monkeypatch
):
    # The target is a subprocess, which does not inherit sys.path.
    install_plugin()
    monkeypatch.setattr(client, "BENCHMARK_DURATION_S", 0.05)
    checkpoint, dataset = trained_model_and_dataset
    onnx_path, model_format = tmp_path / "export.onnx", ExportFormat.parse("reference:fp32")
    export_onnx(checkpoint.model, onnx_path, checkpoint.imgsz)
    exported = ExportedModel(
        checkpoint, onnx_path, model_format, TargetClient(Target(runtime="reference")), dataset
    )
    measurement = exported.measure_latency(exported.convert_baseline(onnx_path))
    assert measurement.median_ms > 0
    assert measurement.runtime.startswith("reference ")
    assert measurement.runtime.endswith("(example-plugin==1.0)")
    assert exported.evaluate_accuracy(dataset, "val").map50 > 0.7
    exported.write(tmp_path / model_format.file_name)
    assert (tmp_path / "model_reference.onnx").is_file()


def test_settings_accept_and_list_plugins(install_plugin):
    with pytest.raises(SlimError, match=r"`search.criterion` is 'filter_l2'.*'fisher'\. .*installed"):
        read_sweep_settings({"search.criterion": ["gamma", "filter_l2"]})
    install_plugin()
    settings = read_sweep_settings(
        {"search.criterion": ["gamma", "Filter_L2"], "sparse.schedule": "quadratic"}
    )
    assert settings.get_search_dimensions()["criterion"] == ["gamma", "filter_l2"]
    assert settings.get_search_dimensions()["schedule"] == "quadratic"
    with pytest.raises(SlimError, match="'tensorrt', 'reference'"):
        Target.parse({"runtime": "unknown"})
    with pytest.raises(SlimError, match="supports only fp32"):
        Target.parse({"runtime": "reference", "precision": "int8"})
    with pytest.raises(SlimError, match="engine, reference"):
        ExportFormat.parse("tflite")
    for choices in ("`fisher`, `filter_l2`.", "`step`, `quadratic`.", "`tensorrt`, `reference`."):
        assert choices in render_settings_reference()


def test_help_lists_plugins_without_importing_them():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "slimsweep", "prune", "--help"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(PLUGIN_PACKAGE), *sys.path])},
        capture_output=True,
        text=True,
        check=True,
    )
    assert "fisher|filter_l2" in process.stdout
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "slimcore.plugins" in imported_modules
    assert imported_modules.isdisjoint({"torch", "numpy"})


@pytest.mark.parametrize(
    ("settings_type", "values"),
    [
        (PruneSettings, {"criterion": "filter_l2"}),
        (SparseSettings, {"schedule": "quadratic"}),
        (Target, {"runtime": "reference"}),
    ],
)
def test_plugin_version_changes_only_the_keys_that_use_the_plugin(install_plugin, settings_type, values):
    builtin_keys = compute_cache_keys(PruningStepStage, [settings_type()])
    install_plugin(version="1.0")
    plugin_keys = compute_cache_keys(PruningStepStage, [settings_type(**values)])
    install_plugin(version="1.1")
    assert compute_cache_keys(PruningStepStage, [settings_type(**values)]) != plugin_keys
    assert compute_cache_keys(PruningStepStage, [settings_type()]) == builtin_keys


@pytest.mark.parametrize(
    ("reference_text", "message"),
    [
        ("absent_module:Spec", "failed to load: ModuleNotFoundError"),
        ("example_schedules:compute_quadratic_factor", "does not implement RuntimeSpec. It has no `backend`"),
    ],
)
def test_broken_plugin_is_reported_and_leaves_builtins_usable(install_plugin, reference_text, message):
    install_plugin(entry_points=f"[slimsweep.runtimes]\nbroken = {reference_text}\n")
    with pytest.raises(SlimError, match=f"'broken'.*example-plugin==1.0.* {message}"):
        read_sweep_settings({"targets.npu.runtime": "broken"})
    assert ExportFormat.parse("engine").runtime == "tensorrt"


def test_name_from_two_distributions_is_rejected(install_plugin):
    install_plugin()
    install_plugin(name="other-plugin")
    with pytest.raises(SlimError, match=r"example-plugin==1\.0 and other-plugin==1\.0 each provide"):
        SCHEDULES["quadratic"]


def test_plugin_cannot_replace_a_builtin_runtime_or_its_format(install_plugin):
    spec = RUNTIMES["onnxruntime"]
    copy_reference = f"{type(spec).__module__}:{type(spec).__name__}"
    install_plugin(entry_points=f"[slimsweep.runtimes]\nncnn = absent:Spec\ncopy = {copy_reference}\n")
    assert RUNTIMES["ncnn"].file_suffix == "_ncnn_model"
    with pytest.raises(SlimError, match="'onnxruntime' and 'copy' have the same format_name"):
        ExportFormat.from_target(Target(runtime="copy"))
