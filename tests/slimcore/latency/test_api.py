import json

import pytest

import slimsweep
from slimcore.errors import SlimError
from slimcore.latency import client
from slimcore.latency.frame_time import FrameStages, FrameTime
from slimcore.latency.probe_models import ProbeModel
from slimcore.yolo.checkpoint import save_checkpoint
from slimsweep.cli import app
from sweeps.console.latency import format_frame_budget

pytestmark = pytest.mark.slow


def test_latency_command_measures_frame_time_of_a_calibrated_int8_model(
    trained_checkpoint_path, get_dataset_path, monkeypatch, capsys
):
    monkeypatch.setattr(client, "BENCHMARK_DURATION_S", 0.05)
    calibration_counts = []
    convert_model = client.TargetClient.convert_model

    def count_calibration_images(target_client, path, images=()):
        images = list(images)
        calibration_counts.append(len(images))
        return convert_model(target_client, path, images)

    monkeypatch.setattr(client.TargetClient, "convert_model", count_calibration_images)
    arguments = ["latency", str(trained_checkpoint_path), "--data", str(get_dataset_path("detect"))]
    app([*arguments, "--precision", "int8", "--conf", "0.01", "--json"], standalone_mode=False)
    measurement = json.loads(capsys.readouterr().out)
    frame_time = FrameTime.model_validate(measurement["frame_time"])
    assert (measurement["precision"], frame_time.conf) == ("int8", 0.01)
    assert calibration_counts[0] == frame_time.frame_count
    assert frame_time.model.detection_count > 0
    assert frame_time.model.overhead_ms == pytest.approx(
        frame_time.model.total_ms - frame_time.model.inference_ms
    )


@pytest.mark.parametrize(
    ("has_baseline", "speedup", "expected_suffix"),
    [
        (False, 1.01, ""),
        (False, None, " (upper bounds)"),
        (True, 2, ", base model 10.00 ms (2.00×)"),
        (True, None, ", base model 10.00 ms (upper bounds)"),
    ],
)
def test_format_frame_budget_states_the_time_to_subtract(has_baseline, speedup, expected_suffix):
    stages = FrameStages(
        total_ms=5, preprocess_ms=0.5, inference_ms=4.25, postprocess_ms=0.25, max_ms=6, detection_count=2
    )
    frame_time = FrameTime(
        model=stages,
        base=stages.model_copy(update={"total_ms": 10}),
        speedup=speedup,
        frame_count=12,
        frame_shape=(360, 640),
        conf=0.25,
        resize_method="OpenCV",
    )
    assert format_frame_budget("best.pt", frame_time, has_baseline=has_baseline) == [
        f"Frame time of best.pt: 5.00 ms{expected_suffix}",
        "  preprocessing 0.50, inference 4.25, postprocessing 0.25 ms",
        "For --max-latency-ms, subtract 0.75 ms from your frame budget "
        "(frame height 360, width 640, conf 0.25).",
    ]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"conf": 0.5}, "requires --data"),
        ({"data": "data.yaml", "sustained": "60s"}, "separate measurements"),
        ({"data": "data.yaml", "conf": 0}, "--conf must be"),
        ({"data": "data.yaml", "conf": 25}, "--conf must be"),
        ({"data": "data.yaml", "conf": float("nan")}, "--conf must be"),
        (
            {"data": "data.yaml", "runtime": "command", "command": "true {onnx}"},
            "in a loop",
        ),
    ],
)
def test_invalid_options_are_rejected_before_the_model_is_read(options, expected_message):
    with pytest.raises(SlimError, match=expected_message):
        slimsweep.latency("missing.pt", **options)


def test_data_is_rejected_for_an_export_or_a_sweep(tmp_path):
    probe_model = ProbeModel(input_size=32, kernel=3, widths=(16, 16), depthwise=False, silu=True)
    onnx_path = probe_model.write_onnx(tmp_path / "model.onnx")
    for model, base in ((onnx_path, None), ("missing.pt", onnx_path)):
        with pytest.raises(SlimError, match=r"model\.onnx is an export"):
            slimsweep.latency(model, base=base, data="data.yaml")
    with pytest.raises(SlimError, match="only to a model file"):
        app(["latency", str(tmp_path), "--data", "data.yaml"], standalone_mode=False)


def test_baseline_of_another_task_is_rejected(trained_checkpoint_path, build_stock_model, tmp_path):
    save_checkpoint(build_stock_model("yolov8n-cls"), tmp_path / "classifier.pt")
    with pytest.raises(SlimError, match="--base must have the task and the class count"):
        slimsweep.latency(trained_checkpoint_path, base=tmp_path / "classifier.pt", data="data.yaml")
