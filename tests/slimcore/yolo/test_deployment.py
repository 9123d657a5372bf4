"""The deployment counts equal those of stock `predict`, for every task."""

import dataclasses
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from ultralytics import YOLO
from ultralytics.utils.metrics import batch_probiou, box_iou
from ultralytics.utils.ops import xywh2xyxy, xyxyxyxy2xywhr

from slimcore.api import load_model_and_dataset
from slimcore.deployment_counts import unpack_counts
from slimcore.yolo.checkpoint import save_checkpoint
from slimcore.yolo.deployment import match_detections
from slimcore.yolo.validation import evaluate_accuracy
from tracking.analysis.deployment import compute_deployment_metrics


def load_inputs(model, data, image_count=None, imgsz=None):
    checkpoint, dataset = load_model_and_dataset(model, data, imgsz=imgsz, trust_model=False)
    return checkpoint, dataclasses.replace(dataset, splits={"val": dataset.splits["val"][:image_count]})


def predict_with_stock(path, checkpoint, dataset, conf):
    images = [str(sample.image) for sample in dataset.splits["val"]]
    return YOLO(path).predict(
        images, conf=conf, imgsz=checkpoint.imgsz, rect=False, device="cpu", verbose=False
    )


def count_stock_matches(results, dataset):
    """Return the number of true positives and of detections by class name, for boxes or rotated boxes."""
    true_positives, detections = Counter(), Counter()
    for sample, result in zip(dataset.splits["val"], results, strict=True):
        scale = np.array(sample.shape[::-1], np.float32)
        if dataset.task == "obb":
            predicted = result.obb
            corners = np.array(sample.polygons, np.float32).reshape(-1, 4, 2) * scale
            objects = xyxyxyxy2xywhr(torch.from_numpy(corners.reshape(-1, 8))).reshape(-1, 5)
            iou = batch_probiou(predicted.xywhr, objects)
        else:
            predicted = result.boxes
            iou = box_iou(predicted.xyxy, torch.from_numpy(xywh2xyxy(sample.boxes) * np.tile(scale, 2)))
        unmatched = set(range(len(sample.classes)))
        for overlaps, cls in zip(iou.tolist(), predicted.cls.int().tolist(), strict=True):
            detections[dataset.names[cls]] += 1
            candidates = [i for i in unmatched if sample.classes[i] == cls and overlaps[i] >= 0.5]
            if candidates:
                unmatched.remove(max(candidates, key=overlaps.__getitem__))
                true_positives[dataset.names[cls]] += 1
    return true_positives, detections


def assert_matches_stock(path, checkpoint, dataset, cpu, thresholds):
    accuracy = evaluate_accuracy(checkpoint, dataset, "val", cpu, folds=True)
    recalls = []
    for conf in thresholds:
        results = predict_with_stock(path, checkpoint, dataset, conf)
        true_positives, detections = count_stock_matches(results, dataset)
        metrics = compute_deployment_metrics(accuracy, conf)
        for name, group in metrics.classes.items():
            assert group.recall == true_positives[name] / group.objects
            assert group.precision == (true_positives[name] / detections[name] if detections[name] else None)
        assert sum(round(size.recall * size.objects) for size in metrics.sizes.values()) == (
            true_positives.total()
        )
        recalls.append(metrics.recall)
    assert recalls[0] > max(0.5, recalls[-1])


@pytest.mark.parametrize("image_size", [(64, 64), (64, 48)])
def test_precision_and_recall_equal_those_of_stock_predict(
    trained_checkpoint_path, get_dataset_path, cpu, tmp_path, image_size
):
    data = shutil.copytree(get_dataset_path("detect").parent, tmp_path / "data")
    for image in (data / "images/val").iterdir():
        Image.open(image).resize(image_size).save(image)
    inputs = load_inputs(trained_checkpoint_path, data)
    assert_matches_stock(trained_checkpoint_path, *inputs, cpu, (0.01, 0.25, 0.83, 0.99))


def test_rotated_boxes_of_trained_model_equal_those_of_stock_predict(fixtures_directory, cpu):
    path = fixtures_directory / "models/ships-yolov8n-obb.pt"
    assert_matches_stock(path, *load_inputs(path, fixtures_directory / "data/ships", 24), cpu, (0.25, 0.8))


@pytest.mark.parametrize(
    ("name", "task"),
    [("yolo26n", "detect"), ("yolov8n-obb", "obb"), ("yolov8n-seg", "segment"), ("yolov8n-pose", "pose")],
)
def test_detection_count_equals_that_of_stock_predict(
    build_stock_model, get_dataset_path, cpu, tmp_path, name, task
):
    checkpoint = build_stock_model(name)
    head = checkpoint.model.model[-1]
    for branch in head.cv3:
        branch[-1].bias.data.zero_()
    if task == "segment":
        # Every mask fills its box, so whether it is empty does not depend on its resolution.
        head.proto.cv3.bn.bias.data.fill_(5)
        for branch in head.cv4:
            branch[-1].bias.data.fill_(5)
    save_checkpoint(checkpoint, tmp_path / "model.pt")
    inputs = load_inputs(tmp_path / "model.pt", get_dataset_path(task), 4)
    tables = unpack_counts(evaluate_accuracy(*inputs, "val", cpu, folds=True).deployment_counts)
    for threshold_index in (25, 53):
        results = predict_with_stock(tmp_path / "model.pt", *inputs, threshold_index / 100)
        classes = torch.cat([(result.obb if task == "obb" else result.boxes).cls for result in results])
        actual = (tables.true_positives + tables.false_positives)[threshold_index]
        assert actual.tolist() == classes.int().bincount(minlength=2).tolist()
    assert tables.false_positives[25].sum() > 0


def evaluate_oracle(build_stock_model, get_dataset_path, cpu, name, task, outputs, **sample_fields):
    """Evaluate fixed `outputs`, with one row per candidate box, on one 64 px image with the given labels."""
    checkpoint = build_stock_model(name)
    _, dataset = load_inputs(f"{name}.yaml", get_dataset_path(task), 1, imgsz=64)
    fields = {"polygons": []} | {
        key: list(np.array(value, np.float32)) if key == "polygons" else np.array(value, np.float32)
        for key, value in sample_fields.items()
    }
    dataset.splits["val"][0] = dataclasses.replace(dataset.splits["val"][0], **fields)
    rows, *prototypes = outputs
    # Padding avoids the shapes that Ultralytics interprets as those of an end-to-end head.
    decoded = torch.nn.functional.pad(torch.tensor(rows, dtype=torch.float32).T[None], (0, 10))
    result = (decoded, *prototypes) if prototypes else decoded
    return evaluate_accuracy(checkpoint, dataset, "val", cpu, folds=True, forward=lambda _: result)


def test_class_that_is_never_the_top_score_has_high_ap_and_no_recall(
    build_stock_model, get_dataset_path, cpu
):
    rows = [[16, 16, 32, 32, 0.9, 0.6], [48, 48, 6, 6, 0.3, 0]]
    accuracy = evaluate_oracle(
        *(build_stock_model, get_dataset_path, cpu, "yolov8n", "detect", [rows]),
        classes=[1, 0, 0],
        boxes=[[0.25, 0.25, 0.5, 0.5], [0.75, 0.75, 6 / 64, 6 / 64], [0.9, 0.1, 0.04, 0.04]],
    )
    metrics = compute_deployment_metrics(accuracy, 0.25)
    block, disc = metrics.classes.values()
    assert disc.ap > 0.99
    assert (disc.recall, disc.precision, block.recall, block.precision) == (0, None, 0.5, 0.5)
    assert {name: size.recall for name, size in metrics.sizes.items()} == {
        "small": 0,
        "medium": 1,
        "xlarge": 0,
    }
    # As in `predict`, a confidence that equals the threshold does not pass it.
    assert [compute_deployment_metrics(accuracy, conf).recall for conf in (0.29, 0.3)] == [0.25, 0]


def test_pose_matches_by_keypoints_and_ignores_objects_without_any(build_stock_model, get_dataset_path, cpu):
    centers = [(12, 12), (36, 12), (12, 44)]
    keypoints = [[(x, y - 4, 2), (x - 4, y + 4, 2), (x + 4, y + 4, 2)] for x, y in centers]
    rows = [
        [x, y, 16, 16, 0.9, 0, *np.ravel(points)] for (x, y), points in zip(centers, keypoints, strict=True)
    ]
    rows[1][6:] = [60, 60, 2] * 3
    labels = np.array(keypoints) / (64, 64, 1)
    labels[2] = 0
    accuracy = evaluate_oracle(
        *(build_stock_model, get_dataset_path, cpu, "yolov8n-pose", "pose", [rows]),
        classes=[0, 0, 0],
        boxes=[[x / 64, y / 64, 0.25, 0.25] for x, y in centers],
        keypoints=labels,
    )
    [group] = compute_deployment_metrics(accuracy, 0.25).classes.values()
    assert (group.objects, group.recall, group.precision) == (2, 0.5, 0.5)


def test_segmentation_matches_by_mask(build_stock_model, get_dataset_path, cpu):
    prototypes = torch.zeros(1, 32, 16, 16)
    prototypes[0, 0] = 1
    prototypes[0, 1] = -1
    prototypes[0, 1, 8:10] = 1
    # Both boxes are exact, but the second mask covers a quarter of its object.
    rows = [[16, 16, 32, 32, 0.9, 0, 1, *[0] * 31], [48, 48, 32, 32, 0.9, 0, 0, 1, *[0] * 30]]
    # This detection's mask is empty, so it is not a false positive.
    rows.append([48, 16, 32, 32, 0.9, 0, -1, *[0] * 31])
    square = np.array([(0, 0), (0.5, 0), (0.5, 0.5), (0, 0.5)])
    accuracy = evaluate_oracle(
        *(build_stock_model, get_dataset_path, cpu, "yolov8n-seg", "segment", [rows, prototypes]),
        classes=[0, 0],
        boxes=[[0.25, 0.25, 0.5, 0.5], [0.75, 0.75, 0.5, 0.5]],
        polygons=[square, square + 0.5],
    )
    [group] = compute_deployment_metrics(accuracy, 0.25).classes.values()
    assert (group.objects, group.recall, group.precision) == (2, 0.5, 0.5)


def test_rotated_boxes_match_by_angle(build_stock_model, get_dataset_path, cpu):
    rows = [[32, 12, 48, 8, 0.9, 0, 0], [32, 40, 48, 8, 0.9, 0, np.pi / 2]]
    rectangle = np.array([(8, 8), (56, 8), (56, 16), (8, 16)]) / 64
    accuracy = evaluate_oracle(
        *(build_stock_model, get_dataset_path, cpu, "yolov8n-obb", "obb", [rows]),
        classes=[0, 0],
        boxes=[[0.5, 12 / 64, 0.75, 0.125], [0.5, 40 / 64, 0.75, 0.125]],
        polygons=[rectangle, rectangle + np.array([0, 28 / 64])],
    )
    metrics = compute_deployment_metrics(accuracy, 0.25)
    assert (metrics.recall, metrics.precision, list(metrics.sizes)) == (0.5, 0.5, ["large"])


def test_classifier_counts_equal_top_class_of_stock_predict(
    build_stock_model, get_dataset_path, cpu, tmp_path
):
    save_checkpoint(build_stock_model("yolov8n-cls"), tmp_path / "model.pt")
    checkpoint, dataset = load_inputs(tmp_path / "model.pt", get_dataset_path("classify"))
    results = predict_with_stock(tmp_path / "model.pt", checkpoint, dataset, 0.9)
    predicted = np.array([result.probs.top1 for result in results])
    expected = np.array([sample.classes[0] for sample in dataset.splits["val"]])
    metrics = compute_deployment_metrics(evaluate_accuracy(checkpoint, dataset, "val", cpu, folds=True), 0.9)
    assert [group.recall for group in metrics.classes.values()] == [
        np.mean(predicted[expected == cls] == cls) for cls in (0, 1)
    ]
    assert metrics.sizes == {}


def test_counting_changes_no_score_and_object_sizes_ignore_the_input_shape(trained_model_and_dataset, cpu):
    checkpoint, dataset = trained_model_and_dataset
    final = evaluate_accuracy(checkpoint, dataset, "val", cpu, folds=True)
    assert final.per_class == evaluate_accuracy(checkpoint, dataset, "val", cpu).per_class
    resized = evaluate_accuracy(checkpoint.with_input_size((32, 96)), dataset, "val", cpu, folds=True)
    assert resized.deployment_counts.size_objects == final.deployment_counts.size_objects


def test_more_confident_detection_takes_the_object():
    similarity = np.array([[0.9, 0.6, 0.0], [0.55, 0.5, 0.49]])
    assert match_detections(similarity, np.array([0.3, 0.8, 0.9])).tolist() == [1, 0, -1]
