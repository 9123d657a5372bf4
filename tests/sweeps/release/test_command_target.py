"""Command targets in `latency` and `release`, and the trust that a stored command requires."""

import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import slimsweep
from slimcore.errors import SlimError
from slimcore.latency.disturbance import is_disturbed
from slimcore.latency.target import Target
from sweeps.config.schema import read_settings
from sweeps.release.plan import plan_artifacts
from tests.sweeps.release.helpers import DEFAULT_FILE_NAMES, run_release
from tracking.analysis.artifact_latency import get_artifact_latency
from tracking.storage.trial_repository import TrialRepository

EXAMPLE_FILE = Path(__file__).parents[3] / "examples/command-target/sweep.yaml"


@pytest.fixture(autouse=True)
def empty_trust_records(tmp_path, monkeypatch):
    monkeypatch.setattr("sweeps.trust.get_cache_directory", lambda name: tmp_path / "cache" / name)


@pytest.fixture
def marker_program(tmp_path):
    """A program that creates the file `ran` beside itself."""
    path = tmp_path / "measure"
    path.write_text(f"""#!/bin/sh\ntouch {tmp_path}/ran; echo '{{"latency_ms": [4]}}'\n""")
    path.chmod(0o755)
    return path


def test_example_measures_and_scores_a_release(create_sweep, expected_results, output_directory, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    target = read_settings(EXAMPLE_FILE, {"model": "best.pt", "data": "data.yaml"}).targets["opencv"]
    directory = create_sweep(opencv=target.model_dump())
    slimsweep.trust(directory.root.path)
    release = run_release(directory, output_directory, target="opencv", trial="t001")
    assert {file.name for file in release.files} == DEFAULT_FILE_NAMES
    artifact = release.artifacts[1]
    assert (artifact.name, artifact.target) == ("model.onnx", "opencv")
    assert artifact.map50_95 == pytest.approx(expected_results["score"], abs=0.002)
    assert artifact.latency_ms > 0
    assert "run_opencv.py" in artifact.conditions
    assert not any("ONNX Runtime" in warning for warning in release.warnings)
    assert "interleaved" not in (output_directory / "MODEL_CARD.md").read_text()


def test_int8_release_passes_training_images_and_labels_its_estimated_score(
    create_sweep, marker_program, output_directory, monkeypatch
):
    monkeypatch.setattr("slimcore.export.exported_model.CALIBRATION_IMAGE_COUNT", 8)
    calibration_path = marker_program.with_name("calibration.npy")
    marker_program.write_text(f'{marker_program.read_text()}cp "$2" {calibration_path}\n')
    command = f"{marker_program} {{onnx}} {{calibration}}"
    directory = create_sweep(board={"runtime": "command", "command": command, "precision": "int8"})
    slimsweep.trust(directory.root.path)
    options = {"target": "board", "trial": "t001", "max_map_drop": 0.5, "max_class_drop": 1}
    release = run_release(directory, output_directory, max_latency_ms=4.5, **options)
    artifact = release.artifacts[1]
    assert (artifact.format, artifact.latency_ms) == ("onnx:fp32", 4)
    assert ", int8, " in artifact.conditions
    assert any("from ONNX Runtime in int8" in warning for warning in release.warnings)
    assert np.load(calibration_path).shape == (8, 3, 64, 64)


@pytest.mark.parametrize("setting", ["command", "python"])
def test_stored_program_runs_only_after_it_is_trusted(
    create_sweep, marker_program, output_directory, setting
):
    target = {"python": str(marker_program)}
    if setting == "command":
        target = {"runtime": "command", "command": f"{marker_program} {{onnx}}"}
    directory = create_sweep(board=target)
    path, marker = directory.root.path, marker_program.with_name("ran")
    for operation in (
        lambda: run_release(directory, output_directory, target="board"),
        lambda: slimsweep.retime(path),
        lambda: slimsweep.retime(path, target="board", command_timeout=5),
        lambda: slimsweep.run(directory.settings.path, model="best.pt", data="data.yaml"),
        lambda: slimsweep.check(directory.settings.path, model="best.pt", data="data.yaml"),
    ):
        with pytest.raises(
            SlimError, match=f"not trusted.*{re.escape(str(marker_program))}.*slimsweep trust"
        ):
            operation()
    assert not marker.exists()
    [description] = slimsweep.trust(path)
    assert str(marker_program) in description
    if setting == "command":
        assert slimsweep.retime(path, target="board").base.latency_ms == 4
        create_sweep(board=target | {"working_directory": "/"})
        with pytest.raises(SlimError, match="not trusted"):
            slimsweep.retime(path)


def test_command_from_flags_is_trusted_and_works_from_another_directory(
    completed_sweep, marker_program, monkeypatch
):
    path = completed_sweep.root.path
    monkeypatch.chdir(marker_program.parent)
    with pytest.raises(SlimError, match=r"board cannot be used.*not JSON"):
        slimsweep.retime(path, target="board", runtime="command", command="echo {onnx}")
    assert completed_sweep.read_sweep().targets == ("host CPU",)
    slimsweep.retime(path, target="board", runtime="command", command="./measure {onnx}")
    monkeypatch.chdir("/")
    marker_program.write_text(marker_program.read_text().replace("[4]", "[8]"))
    assert [row.latency_ms for row in slimsweep.retime(path, target="board").measured] == [8, 8, 8]


def test_only_the_float_onnx_file_is_measured_and_limited_on_a_command_target():
    targets = {"board": Target(runtime="command", command="measure {onnx}", precision="int8")}

    def summarize_plan(*formats):
        specs = plan_artifacts(formats, "board", targets, False)
        return [(spec.format.file_name, spec.target_name, spec.is_latency_limited) for spec in specs]

    assert summarize_plan() == summarize_plan("onnx") == [("model.onnx", "board", True)]
    assert summarize_plan("onnx:int8")[1:] == [("model_int8.onnx", "local onnxruntime", False)]
    with pytest.raises(SlimError, match="Invalid format"):
        summarize_plan("command")


def test_printed_latency_is_not_corrected_for_drift(marker_program, completed_sweep):
    slimsweep.retime(
        completed_sweep.root.path, target="board", runtime="command", command=f"{marker_program} {{onnx}}"
    )
    measurement = TrialRepository(completed_sweep)["t001"].timings["board"]
    measurement = measurement.model_copy(update={"median_ms": 8.7, "p95_ms": 9, "base_median_ms": 11})
    for sweep_baseline_ms in (5, 10, 12):
        assert not is_disturbed(measurement, sweep_baseline_ms)
        metrics = get_artifact_latency(measurement, sweep_baseline_ms, "fp32")
        assert (metrics["latency_ms"], metrics["latency_p95_ms"], metrics["speedup"]) == (8.7, 9, 11 / 8.7)


def test_model_that_always_fails_does_not_prevent_remeasuring(completed_sweep, marker_program):
    path, warnings = completed_sweep.root.path, []
    slimsweep.retime(path, target="board", runtime="command", command=f"{marker_program} {{onnx}}")
    marker_program.write_text(marker_program.read_text().replace("[4]", "[8]"))
    repository = TrialRepository(completed_sweep)
    repository.update_trial("t001", shape="unsupported", onnx="missing.onnx", timings={})
    slimsweep.retime(path, target="board", warn=warnings.append)
    trials = TrialRepository(completed_sweep).list_trials()
    latencies = {trial.id: trial.timings["board"].median_ms for trial in trials if "board" in trial.timings}
    assert "t001" not in latencies
    assert (latencies["base"], latencies["t002"]) == (8, 8)
    assert sum("t001 has no latency on board" in warning for warning in warnings) == 1


def test_changing_a_latency_independent_setting_keeps_the_measurements(completed_sweep, marker_program):
    path, warnings = completed_sweep.root.path, []
    slimsweep.retime(path, target="board", runtime="command", command=f"{marker_program} {{onnx}}")
    marker_program.write_text(marker_program.read_text().replace("[4]", "[8]"))
    table = slimsweep.retime(path, target="board", working_directory="/", warn=warnings.append)
    assert [row.latency_ms for row in table.measured] == [4, 4, 4]
    assert any("Kept the stored latencies on board" in warning for warning in warnings)
    assert completed_sweep.read_sweep().get_target_settings("board")["board"]["working_directory"] == "/"
