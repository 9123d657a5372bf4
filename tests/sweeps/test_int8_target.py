"""A model on an INT8 target, from its pipeline to its release: one file is scored, timed and released."""

import json
import math

import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema

import slimsweep
from slimcore.export import converted_accuracy
from slimcore.export.conversion import convert_model
from slimcore.export.float_layers import FLOAT_LAYERS_KEY
from slimcore.latency import client, disturbance
from slimcore.yolo.checkpoint import save_checkpoint
from sweeps import driver
from sweeps.config.schema import read_settings
from sweeps.latency.service import create_latency_services
from sweeps.pipeline.context import TrialSpec
from sweeps.pipeline.events import ModelExported, StageStarted, TrialCompleted
from sweeps.pipeline.locks import StageLockManager
from sweeps.pipeline.runner import TrialPipeline
from sweeps.planning import resume
from sweeps.planning.preflight import run_preflight
from sweeps.planning.resources import detect_local_resources
from tracking.records import TrialRecord
from tracking.storage.sweep_directory import SweepDirectory
from tracking.storage.trial_repository import TrialRepository

SENSITIVE_LAYER = "model.2.cv2.conv"
INT8_KEY = "onnxruntime:int8"
pytestmark = pytest.mark.slow


@pytest.fixture
def run_baseline(trained_model_and_dataset, tmp_path, cpu, monkeypatch):
    """Return a function that runs a baseline in this process, and times it once it is exported."""
    monkeypatch.setattr(client, "BENCHMARK_DURATION_S", 0.05)
    monkeypatch.setattr(disturbance, "MAX_SLOWDOWN", math.inf)
    monkeypatch.setattr("slimcore.export.exported_model.CALIBRATION_IMAGE_COUNT", 16)
    # The fixture's val split is too small to resolve the default.
    monkeypatch.setattr(converted_accuracy, "MAX_QUANTIZATION_DROP", 0.06)
    checkpoint, dataset = trained_model_and_dataset
    # One scale cannot resolve the other channels of a layer in which one has such a bias.
    checkpoint.model.get_submodule(SENSITIVE_LAYER.replace(".conv", ".bn")).bias.data[0] = -3000
    save_checkpoint(checkpoint, tmp_path / "sensitive.pt")

    def run_baseline(**targets):
        overrides = {"model": tmp_path / "sensitive.pt", "data": dataset.source, "targets": targets}
        plan = run_preflight(
            read_settings(None, overrides | {"prune.measure": "flops"}), [detect_local_resources()]
        )
        directory = SweepDirectory(tmp_path / "sweep")
        context = driver.create_trial_context(plan, directory)
        resume.write_sweep(directory, plan, None)
        repository, stage_names = TrialRepository(directory), []
        repository.save_trial(TrialRecord(id="base", status="running", started=0))
        services = create_latency_services(repository, directory.root, plan.target_clients, plan.model.imgsz)
        for event in TrialPipeline(
            context, TrialSpec(id="base"), cpu, StageLockManager(directory.root)
        ).run():
            if isinstance(event, StageStarted):
                stage_names.append(event.stage)
            elif isinstance(event, ModelExported):
                repository.update_trial("base", onnx=event.file, shape=event.shape)
                assert services[0].measure_next_model()
            elif isinstance(event, TrialCompleted):
                repository.update_trial(
                    "base", status="complete", measures=event.measures, weights=event.weights
                )
        assert services[0].measure_remaining_models() == []
        return directory, stage_names

    return run_baseline


def list_tflite_operators(content):
    """Omit QUANTIZE, since a Concat requantizes only the operands whose calibrated range differs."""
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    [graph], operators = model.subgraphs, []
    for operator in graph.operators:
        code, output = (
            model.operatorCodes[operator.opcodeIndex].builtinCode,
            graph.tensors[operator.outputs[0]],
        )
        if code != schema.BuiltinOperator.QUANTIZE:
            operators.append((code, output.type, list(output.shape)))
    return operators


def test_released_file_has_the_float_layers_that_were_scored_and_timed(run_baseline, tmp_path):
    directory, stage_names = run_baseline(
        edge={"precision": "int8"}, twin={"precision": "int8", "threads": 2}
    )
    assert stage_names.count("convert") == 1
    [trial] = directory.read_trials()
    converted, measurement = trial.measures.converted[INT8_KEY], trial.timings["edge"]
    assert SENSITIVE_LAYER in converted.float_layers
    assert measurement.float_layers == measurement.base_float_layers == converted.float_layers
    table = slimsweep.results(directory.root.path)
    assert (table.base.map50_95, table.base.speedup) == (converted.val.map50_95, 1)
    assert table.float_base_latency_ms > 0

    released = slimsweep.release(directory.root.path, tmp_path / "release", allow_base=True, max_map_drop=0.1)
    artifacts = {artifact.name: artifact for artifact in released.artifacts}
    assert artifacts["model_int8.onnx"].map50_95 == converted.val.map50_95
    assert (artifacts["model.pt"].map50_95, artifacts["model.pt"].map_drop) == (
        trial.measures.val.map50_95,
        0,
    )
    metadata = {
        entry.key: entry.value for entry in onnx.load(tmp_path / "release/model_int8.onnx").metadata_props
    }
    assert tuple(json.loads(metadata[FLOAT_LAYERS_KEY])) == converted.float_layers
    assert artifacts["model_int8.onnx"].float_layers == converted.float_layers
    card = (tmp_path / "release/MODEL_CARD.md").read_text()
    assert "Scores are those of the int8 file" in card
    assert SENSITIVE_LAYER in card
    assert not any("does not contain" in warning for warning in released.warnings)

    options = {"allow_base": True, "max_map_drop": 0.1, "unmeasured": True}
    released = slimsweep.release(directory.root.path, tmp_path / "float32", **options)
    assert "in int8, which this release does not contain" in released.warnings[-1]


def test_float32_sweep_converts_nothing_until_an_int8_target_is_added(run_baseline):
    directory, stage_names = run_baseline(host={})
    [trial] = directory.read_trials()
    assert "convert" not in stage_names
    assert (trial.measures.converted, trial.timings["host"].float32_median_ms) == ({}, None)

    table = slimsweep.retime(directory.root.path, target="edge", precision="int8", warn=lambda _: None)
    converted = directory.read_trials()[0].measures.converted[INT8_KEY]
    assert SENSITIVE_LAYER in converted.float_layers
    assert (table.base.score_precision, table.base.map50_95) == ("int8", converted.val.map50_95)
    assert table.base.is_measured
    assert table.base.float_map50_95 == trial.measures.val.map50_95


def test_released_tflite_has_the_graph_that_a_command_target_timed(run_baseline, tmp_path, monkeypatch):
    monkeypatch.setattr("sweeps.trust.get_cache_directory", lambda name: tmp_path / "cache" / name)
    program = tmp_path / "measure"
    program.write_text(f"""#!/bin/sh\ncp "$1" {tmp_path}/timed.onnx; echo '{{"latency_ms": [4]}}'\n""")
    program.chmod(0o755)
    target = {"runtime": "command", "command": f"{program} {{onnx}}", "precision": "int8"}
    directory, _ = run_baseline(phone=target)
    slimsweep.trust(directory.root.path)
    # This is the conversion of examples/android/measure.py.
    timed_content = convert_model(tmp_path / "timed.onnx", "litert", "int8").files[".tflite"]

    options = {"trial": "base", "allow_base": True, "max_map_drop": 1, "max_class_drop": 1}
    released = slimsweep.release(
        directory.root.path, tmp_path / "release", formats=["litert:int8"], **options
    )
    artifact = released.artifacts[-1]
    assert artifact.map_drop > converted_accuracy.MAX_QUANTIZATION_DROP
    assert artifact.float_layers == ()
    released_content = (tmp_path / "release" / artifact.name).read_bytes()
    assert list_tflite_operators(released_content) == list_tflite_operators(timed_content)
