import re
import shlex
import shutil
from pathlib import Path

import onnx
import pytest

import slimsweep
from slimcore.errors import SlimError
from slimcore.latency.target import Target
from slimsweep.cli import app
from sweeps.release import extra_finetune
from sweeps.release.plan import plan_artifacts
from tests.sweeps.release.helpers import (
    DEFAULT_FILE_NAMES,
    read_directory_contents,
    run_release,
    update_sweep,
)
from tracking.release_manifest import ReleaseManifest


def test_release_replaces_previous_release_only_with_overwrite(completed_sweep, output_directory):
    run_release(completed_sweep, output_directory, formats=["ncnn"])
    (output_directory / "notes.txt").write_text("user content")
    snapshot = read_directory_contents(output_directory)
    with pytest.raises(SlimError, match="--overwrite"):
        run_release(completed_sweep, output_directory, trial="t002")
    assert read_directory_contents(output_directory) == snapshot
    assert (
        "unpruned"
        in run_release(
            completed_sweep, output_directory, trial="base", allow_base=True, formats=["pt"], overwrite=True
        ).why
    )
    assert set(read_directory_contents(output_directory)) == {*DEFAULT_FILE_NAMES, "notes.txt"}


@pytest.mark.parametrize(
    ("field", "damage", "unmeasured"),
    [
        ("weights", "flip", True),
        ("weights", "truncate", False),
        ("weights", "delete", False),
        ("onnx", "flip", False),
    ],
)
def test_release_rejects_damaged_stored_file(completed_sweep, output_directory, field, damage, unmeasured):
    path = completed_sweep.local_directory / getattr(completed_sweep.read_trials()[0], field)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content[:100] if damage == "truncate" else content)
    if damage == "delete":
        path.unlink()
    with pytest.raises(SlimError, match=f"{re.escape(str(path))} is (damaged|missing)"):
        run_release(completed_sweep, output_directory, unmeasured=unmeasured)
    assert not output_directory.exists()


def test_release_rejects_concurrent_release_to_same_directory(completed_sweep, output_directory, tmp_path):
    (tmp_path / "link").symlink_to(output_directory)
    errors = []

    def release_concurrently(_):
        with pytest.raises(SlimError, match="Another release is being written") as raised:
            run_release(completed_sweep, tmp_path / "link", unmeasured=True, overwrite=True)
        errors.append(raised.value)

    assert (
        run_release(completed_sweep, output_directory, unmeasured=True, announce=release_concurrently).version
        == 1
    )
    assert errors
    assert set(read_directory_contents(output_directory)) == DEFAULT_FILE_NAMES


def test_release_preserves_artifact_that_became_base_model(completed_sweep, output_directory):
    released = run_release(completed_sweep, output_directory, unmeasured=True)
    update_sweep(
        completed_sweep,
        model=str(output_directory / "model.pt"),
        model_digest=released.artifacts[0].sha256["model.pt"],
    )
    snapshot = read_directory_contents(output_directory)
    with pytest.raises(SlimError, match=r"model\.pt is the base model"):
        run_release(completed_sweep, output_directory, unmeasured=True, overwrite=True)
    assert read_directory_contents(output_directory) == snapshot


@pytest.mark.parametrize("relative_path", [".", "images/val/release", "labels"])
def test_release_rejects_output_directory_in_dataset(completed_sweep, expected_results, relative_path):
    root = expected_results["dataset"].root
    snapshot = sorted(root.rglob("*"))
    with pytest.raises(SlimError, match="part of the dataset"):
        run_release(completed_sweep, root / relative_path, unmeasured=True, overwrite=True)
    assert sorted(root.rglob("*")) == snapshot


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trial": "t004"}, "has status 'failed'"),
        ({"trial": "t9"}, "Pareto front: t002, t001, base"),
        ({"trial": "t002", "max_map_drop": 0.02}, r"model.pt of t002 has a drop of 0.0500 .* 0.0300 over"),
        ({"trial": "t001", "max_latency_ms": 4, "unmeasured": True}, "1.000 over --max-latency-ms 4"),
        ({"formats": ["tflite"]}, "one of onnx, openvino, ncnn, litert, engine"),
        ({"formats": ["ncnn:int8"]}, "Use fp32 or fp16"),
        ({"formats": ["onnx:int8"], "unmeasured": True}, "must be evaluated"),
        ({"formats": ["engine"]}, "local tensorrt cannot be used.*trtexec"),
        ({"alias": "v1"}, "MLflow alias must"),
        ({"name": ".."}, "MLflow model name must"),
        ({"name": "a" * 257}, "MLflow model name must"),
        ({"data": "missing.yaml", "finetune_epochs": 1}, "replace --finetune-epochs with --unmeasured"),
        ({"aliass": "a"}, "Did you mean `alias`"),
        ({"data": "missing.yaml"}, "does not exist.*--data.*--unmeasured"),
        ({"max_gflops": 0.1}, "No model meets"),
    ],
)
def test_release_with_invalid_options_writes_nothing(completed_sweep, output_directory, options, message):
    with pytest.raises(SlimError, match=message):
        run_release(completed_sweep, output_directory, **options)
    assert not output_directory.exists()


def test_model_card_command_reproduces_artifacts(
    completed_sweep, output_directory, expected_results, tmp_path, monkeypatch, capsys
):
    shutil.move(shutil.copytree(expected_results["dataset"].root, tmp_path / "copy"), tmp_path / "moved here")
    monkeypatch.chdir(tmp_path)
    options = {"finetune_epochs": 1, "formats": ["onnx:fp16"], "data": "moved here", "max_map_drop": 1}
    first = run_release(completed_sweep, output_directory, **options)
    completed_sweep.write_sweep(
        completed_sweep.read_sweep().model_copy(update={"data": "/missing/data.yaml"})
    )
    monkeypatch.chdir(output_directory)
    [line] = re.findall("slimsweep (release .*)", (output_directory / "MODEL_CARD.md").read_text())
    app(shlex.split(line), standalone_mode=False)
    console_output = capsys.readouterr().out
    reproduced = ReleaseManifest.model_validate_json((output_directory / "release/release.json").read_text())
    assert [artifact.name for artifact in reproduced.artifacts] == [
        "model.pt",
        "model.onnx",
        "model_fp16.onnx",
    ]
    card = (output_directory / "release/MODEL_CARD.md").read_text().partition("## Frame time")[2]
    assert reproduced.artifacts[0].frame_time is None
    for artifact in reproduced.artifacts[1:]:
        stages = artifact.frame_time.model
        assert f"| `{artifact.name}` | {stages.preprocess_ms:.2f} | {stages.inference_ms:.2f} |" in card
        assert f"Frame time of {artifact.name}: {stages.total_ms:.2f} ms" in console_output
    assert reproduced.artifacts[0].sha256 == first.artifacts[0].sha256
    for name in ("model.onnx", "model_fp16.onnx"):
        assert (
            onnx.load(output_directory / name).graph == onnx.load(output_directory / "release" / name).graph
        )


def test_release_defaults_to_format_of_removed_target(create_sweep, output_directory):
    completed_sweep = create_sweep(intel={"runtime": "openvino", "precision": "int8"})
    sweep = completed_sweep.read_sweep()
    removed_targets = {"intel": sweep.settings["targets"].pop("intel")}
    completed_sweep.write_sweep(
        sweep.model_copy(update={"targets": ("host CPU",), "former_targets": removed_targets})
    )
    released = run_release(completed_sweep, output_directory, target="intel", max_map_drop=0.05)
    assert [(artifact.name, artifact.target) for artifact in released.artifacts] == [
        ("model.pt", None),
        ("model.onnx", "host CPU"),
        ("model_int8_openvino_model", "intel"),
    ]
    assert len(released.artifacts[2].sha256) == 3
    assert [artifact.conditions.split(", ")[2] for artifact in released.artifacts[1:]] == ["fp32", "int8"]
    # The baseline has the same weights. Without calibration, its outputs and its NMS would differ.
    frame_time = released.artifacts[2].frame_time
    assert frame_time.base.detection_count == pytest.approx(frame_time.model.detection_count, rel=0.3)
    assert frame_time.model.detection_count > 0
    assert released.arguments == ("--trial=t002", "--target=intel", "--max-map-drop", "0.05")


def test_plan_artifacts_assigns_targets_and_latency_limits():
    targets = {"jetson": Target(runtime="tensorrt", precision="fp16", ssh="jetson"), "pi": Target(ssh="pi")}

    def summarize_plan(*formats):
        return [
            (spec.format.file_name, spec.target_name, spec.is_latency_limited)
            for spec in plan_artifacts(list(formats), "jetson", targets, False)
        ]

    local_onnx = ("model.onnx", "local onnxruntime", False)
    assert summarize_plan() == [local_onnx, ("model_fp16.engine", "jetson", True)]
    assert summarize_plan("onnx:int8", "ncnn") == [
        local_onnx,
        ("model_int8.onnx", "pi", False),
        ("model_ncnn_model", "local ncnn", False),
    ]


@pytest.mark.parametrize("uri", ["s3://bucket/release", "S3://bucket", "gs://bucket/release"])
def test_release_and_demo_reject_uri_as_output_directory(sweep_directory, uri, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SlimError, match="must be a local directory"):
        run_release(sweep_directory, uri)
    with pytest.raises(SlimError, match="must be a local directory"):
        slimsweep.demo(Path(uri))


def test_extra_finetune_is_evaluated_cached_and_rebuilt_if_damaged(
    completed_sweep, output_directory, trained_checkpoint_path
):
    progress_events = []
    first, second = (
        run_release(
            completed_sweep,
            output_directory,
            finetune_epochs=1,
            max_map_drop=1,
            overwrite=True,
            watch=progress_events.append,
        )
        for _ in range(2)
    )
    assert len(progress_events) == 96 // 16 + 1
    assert (first.trial, first.row.trial, second.row) == ("t002", "t002+1", first.row)
    assert first.row.map50_95 == pytest.approx(first.artifacts[1].map50_95, abs=1e-3)
    assert (output_directory / "model.pt").read_bytes() != trained_checkpoint_path.read_bytes()
    assert "| | base | t002 | t002+1 |" in (output_directory / "MODEL_CARD.md").read_text()
    assert [row.trial for row in slimsweep.results(completed_sweep.root.path).rows] == [
        "base",
        "t001",
        "t002",
        "t004",
    ]

    Path(completed_sweep.local_directory, first.row.weights).write_bytes(trained_checkpoint_path.read_bytes())
    run_release(
        completed_sweep,
        output_directory,
        finetune_epochs=1,
        max_map_drop=1,
        overwrite=True,
        watch=progress_events.append,
    )
    assert len(progress_events) == 2 * (96 // 16 + 1)
    assert (output_directory / "model.pt").read_bytes() != trained_checkpoint_path.read_bytes()


def test_extra_finetune_lowers_the_learning_rate_with_the_batch_size(
    completed_sweep, output_directory, monkeypatch
):
    def raise_with_settings(_model, _dataset, finetune, train, *_, **__):
        raise SlimError(f"batch {train.batch}, lr {finetune.lr}")

    monkeypatch.setattr(extra_finetune, "find_max_batch_size", lambda *_: 4)
    monkeypatch.setattr(extra_finetune.stages, "finetune_model", raise_with_settings)
    with pytest.raises(SlimError, match=r"batch 4, lr 0\.002"):
        run_release(completed_sweep, output_directory, finetune_epochs=4, max_map_drop=1)
