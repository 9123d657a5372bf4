import base64
import io
import shutil

import numpy as np
import pytest
from PIL import Image
from ultralytics import YOLO

from slimcore.api import load_model_and_dataset
from slimcore.pruning.importance.gamma_histogram import compute_gamma_histogram
from slimcore.yolo.examples import _select_example_samples, create_examples, predict_examples


def parse_bounding_box(text):
    points = np.array([point.split(",") for point in text.split()], float) / 1000
    return [*points.min(0), *points.max(0)]


def test_detections_match_labels_on_non_square_images(
    trained_checkpoint_path, get_dataset_path, cpu, tmp_path
):
    data = shutil.copytree(get_dataset_path("detect").parent, tmp_path / "data")
    for image in (data / "images/val").iterdir():
        Image.open(image).resize((640, 480)).save(image)
    model, dataset = load_model_and_dataset(trained_checkpoint_path, data, imgsz=None, trust_model=False)
    examples, errors = create_examples(dataset), []
    for example, detections in zip(examples, predict_examples(model, dataset, cpu), strict=True):
        assert Image.open(io.BytesIO(base64.b64decode(example.jpeg))).size == (480, 360)
        for detection in detections:
            label_boxes = [
                parse_bounding_box(label.outline) for label in example.labels if label.cls == detection.cls
            ]
            errors.append(
                np.abs(np.array(label_boxes) - parse_bounding_box(detection.outline)).max(1).min()
                if label_boxes
                else 1
            )
    assert len(examples) == 4 <= len(errors)
    assert np.median(errors) < 0.05


@pytest.mark.parametrize(("name", "data"), [("ships-yolov8n-obb", "ships"), ("nuclei-yolov8n-seg", "nuclei")])
def test_top_confidence_outline_matches_stock_predict(fixtures_directory, cpu, name, data):
    file = fixtures_directory / f"models/{name}.pt"
    model, dataset = load_model_and_dataset(
        file, fixtures_directory / "data" / data, imgsz=None, trust_model=False
    )
    [stock] = YOLO(file).predict(_select_example_samples(dataset)[0].image, device="cpu")
    points = stock.masks.xyn[0] if stock.masks else stock.obb.xyxyxyxyn[0].numpy()
    assert parse_bounding_box(predict_examples(model, dataset, cpu)[0][0].outline) == pytest.approx(
        [*points.min(0), *points.max(0)], abs=0.03
    )


def test_examples_include_pose_keypoints_and_classifier_class(build_stock_model, get_dataset_path, cpu):
    _, pose_dataset = load_model_and_dataset(
        "yolov8n-pose.yaml", get_dataset_path("pose"), imgsz=64, trust_model=False
    )
    assert {
        len(label.keypoints.split()) for example in create_examples(pose_dataset) for label in example.labels
    } == {3}
    confident_model = build_stock_model("yolo11n-pose")
    for scores, points in zip(
        confident_model.model.model[-1].cv3, confident_model.model.model[-1].cv4, strict=True
    ):
        scores[-1].bias.data[:], points[-1].bias.data[2::3] = 9, 9
        scores[-1].weight.data[:] = points[-1].weight.data[:] = 0
        scores[-1].bias.data[0] = 6
    detections = predict_examples(confident_model, pose_dataset, cpu)[0]
    assert {(detection.cls, len(detection.keypoints.split())) for detection in detections} == {(1, 3)}
    model, classification_dataset = load_model_and_dataset(
        "yolov8n-cls.yaml", get_dataset_path("classify"), imgsz=64, trust_model=False
    )
    assert sorted(example.labels[0].cls for example in create_examples(classification_dataset)) == [
        0,
        0,
        1,
        1,
    ]
    assert all(
        detection.score >= 0.5 and not detection.outline
        for [detection] in predict_examples(model, classification_dataset, cpu)
    )


def test_gamma_histogram_bins_scales_by_magnitude(build_stock_model):
    model = build_stock_model("yolov8n").model
    gammas = model.model[0].bn.weight.data
    gammas[:5], gammas[5] = -0.001, 50
    histogram = compute_gamma_histogram(model)
    assert (histogram.width, histogram.counts[0], histogram.counts[-1], histogram.counts[1:12]) == (
        1 / 64,
        5,
        1,
        (0,) * 11,
    )
