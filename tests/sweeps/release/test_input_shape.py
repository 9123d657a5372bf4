import numpy as np
import pytest
from ultralytics import YOLO

from slimcore.yolo.checkpoint import save_checkpoint
from slimcore.yolo.validation import evaluate_accuracy
from tests.sweeps.release.helpers import run_release, store_file


def test_every_released_file_predicts_at_trial_shape(
    completed_sweep, trained_model_and_dataset, output_directory, tmp_path, cpu, monkeypatch
):
    monkeypatch.setenv("CI", "true")  # Stock Ultralytics imports OpenVINO with its telemetry.
    base, dataset = trained_model_and_dataset
    model = base.with_input_size([64, 96])
    save_checkpoint(model, tmp_path / "wide.pt")
    weights = store_file(completed_sweep, "finetune-1", "model.pt", (tmp_path / "wide.pt").read_bytes())
    trial = next(trial for trial in completed_sweep.read_trials() if trial.id == "t001")
    completed_sweep.write_trial(trial.model_copy(update={"weights": weights, "imgsz": (64, 96)}))

    released = run_release(
        completed_sweep,
        output_directory,
        trial="t001",
        formats=["onnx:int8", "openvino", "ncnn"],
        max_map_drop=1,
    )
    expected_score = evaluate_accuracy(model, dataset, "val", cpu).map50_95
    assert len(released.artifacts) == 5
    for artifact in released.artifacts:
        stock = YOLO(output_directory / artifact.name)
        image = np.zeros((200, 300, 3), np.uint8)
        stock.predict(image, device="cpu", verbose=False)
        assert stock.predictor.preprocess([image]).shape == (1, 3, 64, 96)
        if artifact.format != "pt":
            assert artifact.map50_95 == pytest.approx(expected_score, abs=0.04)
    assert "at 64 × 96 pixels" in (output_directory / "MODEL_CARD.md").read_text()
