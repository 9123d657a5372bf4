"""Example val images for the report, with their labels and a model's predictions."""

import base64
import io
from collections import Counter
from typing import Any

import cv2
import numpy as np
from PIL import Image
from ultralytics.utils import PREDICT_IOU
from ultralytics.utils.ops import process_mask_native, xywh2xyxy, xywhr2xyxyxyxy
from ultralytics.utils.patches import imread

from slimcore.data.dataset import Dataset, Sample
from slimcore.errors import sanitize_utf8
from slimcore.hardware import Hardware
from slimcore.image_size import ImageSize, compute_letterbox_scale, get_height_width
from slimcore.results import Detection, ExampleImage
from slimcore.yolo.checkpoint import Checkpoint
from slimcore.yolo.deployment import select_top_class
from slimcore.yolo.validation import PredictionIterator

EXAMPLE_COUNT = 4
MIN_CONFIDENCE = 0.25
"""Ultralytics' default for `predict`."""
MAX_DETECTIONS = 100
_MAX_PREFERRED_OBJECT_COUNT = 20
_THUMBNAIL_SIZE = 480


def create_examples(dataset: Dataset) -> tuple[ExampleImage, ...]:
    """Select up to `EXAMPLE_COUNT` val images, and return their thumbnails and labels."""
    return tuple(
        ExampleImage(
            name=sanitize_utf8(sample.image.name),
            jpeg=_encode_thumbnail(sample),
            labels=_convert_labels(sample, dataset),
        )
        for sample in _select_example_samples(dataset)
    )


def predict_examples(
    checkpoint: Checkpoint, dataset: Dataset, hardware: Hardware
) -> tuple[tuple[Detection, ...], ...]:
    """Return the detections of `checkpoint` on each image of `create_examples`, in the same order."""
    samples = _select_example_samples(dataset)
    predictions = PredictionIterator(checkpoint, dataset, samples, hardware, 1)
    if checkpoint.task == "classify":
        return tuple(
            (Detection(int(prediction.argmax()), round(float(prediction.max()), 2)),)
            for prediction, _ in predictions
        )
    predictions.validator.args.conf, predictions.validator.args.max_det = MIN_CONFIDENCE, MAX_DETECTIONS
    predictions.validator.args.iou = PREDICT_IOU
    predictions.validator.process = process_mask_native  # Masks at the input resolution, as in `predict`.
    network = predictions.forward
    predictions.forward = lambda images: select_top_class(network(images), len(checkpoint.model.names))
    return tuple(
        _convert_predictions(
            {name: tensor.cpu().numpy() for name, tensor in prediction.items()}, sample, checkpoint.imgsz
        )
        for sample, ([prediction], _) in zip(samples, predictions, strict=True)
    )


def _select_example_samples(dataset: Dataset) -> list[Sample]:
    """Greedily select uncrowded images that cover many classes. The selection depends only on the dataset."""
    candidates = sorted(dataset.splits["val"], key=lambda sample: sample.sha256)
    selected: list[Sample] = []
    class_counts: Counter[float] = Counter()

    def score_sample(sample: Sample) -> tuple[bool, float, bool]:
        diversity = sum(1 / (1 + class_counts[cls]) for cls in set(sample.classes.tolist()))
        return 0 < len(sample.classes) <= _MAX_PREFERRED_OBJECT_COUNT, diversity, len(sample.classes) > 1

    while candidates and len(selected) < EXAMPLE_COUNT:
        selected.append(max(candidates, key=score_sample))
        candidates.remove(selected[-1])
        class_counts.update(set(selected[-1].classes.tolist()))
    return selected


def _encode_thumbnail(sample: Sample) -> str:
    """Return a Base64 JPEG thumbnail. For a multispectral image, it shows the first band."""
    image = Image.fromarray(imread(str(sample.image))[..., ::-1])
    image.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    image.save(encoded := io.BytesIO(), "JPEG", quality=80)
    return base64.b64encode(encoded.getvalue()).decode()


def _convert_labels(sample: Sample, dataset: Dataset) -> tuple[Detection, ...]:
    if dataset.task == "classify":
        return (Detection(int(sample.classes[0]), 1),)
    outlines = (
        sample.polygons
        if dataset.task in {"obb", "segment"}
        else _convert_boxes_to_polygons(xywh2xyxy(sample.boxes))
    )
    keypoints = (
        []
        if sample.keypoints is None
        else [points_of_object[points_of_object[:, 2] > 0, :2] for points_of_object in sample.keypoints]
    )
    return tuple(
        Detection(
            int(cls),
            1,
            _format_points(outlines[index]),
            _format_points(keypoints[index]) if keypoints else "",
        )
        for index, cls in enumerate(sample.classes[:MAX_DETECTIONS])
    )


def _convert_predictions(
    prediction: dict[str, Any], sample: Sample, imgsz: ImageSize
) -> tuple[Detection, ...]:
    # The image is centered in the input.
    height, width = get_height_width(imgsz)
    extent = np.array(sample.shape[::-1]) * compute_letterbox_scale(sample.shape, imgsz)

    def format_image_points(points: Any) -> str:
        return _format_points((points - ((width, height) - extent) / 2) / extent)

    boxes = prediction["bboxes"]
    outlines = list(xywhr2xyxyxyxy(boxes) if boxes.shape[1] == 5 else _convert_boxes_to_polygons(boxes))
    for index, mask in enumerate(prediction.get("masks", ())):
        contours = cv2.findContours(mask.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
        if contours:
            tolerance = max(height, width) / 300
            outline = cv2.approxPolyDP(max(contours, key=cv2.contourArea), tolerance, True)[:, 0]
            outlines[index] = (outline + 0.5) * height / len(mask)
    keypoints = [
        points_of_object[(points_of_object[:, 2:] > 0.5).all(1), :2]
        for points_of_object in prediction.get("keypoints", ())
    ]
    return tuple(
        Detection(
            int(cls),
            round(float(score), 2),
            format_image_points(outlines[index]),
            format_image_points(keypoints[index]) if keypoints else "",
        )
        for index, (cls, score) in enumerate(zip(prediction["cls"], prediction["conf"], strict=True))
    )


def _convert_boxes_to_polygons(boxes: Any) -> Any:
    return boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)


def _format_points(points: Any) -> str:
    return " ".join(f"{1000 * x:.0f},{1000 * y:.0f}" for x, y in points)
