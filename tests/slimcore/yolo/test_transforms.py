import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torch.testing import assert_close
from torchvision import transforms as tv
from ultralytics import YOLO
from ultralytics.data import augment

from slimcore.data.reader import read_dataset
from slimcore.yolo import checkpoint
from slimcore.yolo.export import export_onnx
from slimcore.yolo.images import build_dataset
from slimcore.yolo.transforms import convert_normalization, get_custom_transforms
from slimcore.yolo.validation import PredictionIterator

NORMALIZE = tv.Normalize((0.4, 0.5, 0.6), (0.2, 0.3, 0.4))
CUSTOM_TRANSFORMS = {
    "stretch": [tv.Resize((64, 64)), tv.ToTensor(), NORMALIZE],
    "partial_crop": [tv.Resize(80), tv.CenterCrop(64), tv.ToTensor()],
    "letterbox": [np.asarray, augment.ClassifyLetterBox(64), tv.ToTensor()],
    "ultralytics_8.0": [augment.CenterCrop(64), augment.ToTensor(), NORMALIZE],
}


@pytest.fixture
def classifier(build_stock_model):
    stock_model = build_stock_model("yolov8n-cls")
    stock_model.model.names = {0: "left", 1: "right"}
    return stock_model


@pytest.fixture
def wide_dataset(classifier, tmp_path):
    """Wide images of dark noise, with a white bar at the end that the class names."""
    generator = np.random.default_rng(0)
    for split in ("train", "val"):
        for name, columns in (("left", slice(0, 20)), ("right", slice(-20, None))):
            pixels = generator.integers(0, 64, (32, 160, 3), dtype=np.uint8)
            pixels[:, columns] = 255
            (tmp_path / "data" / split / name).mkdir(parents=True)
            Image.fromarray(pixels).save(tmp_path / "data" / split / name / "0.png")
    return read_dataset(tmp_path / "data", classifier.dataset_requirements)


def test_stock_transforms_are_not_custom(classifier):
    for steps in (augment.classify_transforms(96).transforms, [augment.CenterCrop(64), augment.ToTensor()]):
        classifier.model.transforms = tv.Compose(steps)
        assert get_custom_transforms(classifier.model) is None


@pytest.mark.parametrize(
    ("name", "imgsz"),
    [
        ("stretch", 64),
        ("partial_crop", 96),
        ("letterbox", 96),
        ("ultralytics_8.0", 64),
        ("stretch", (64, 96)),
        ("partial_crop", (96, 64)),
    ],
)
def test_scoring_and_export_match_stock_predict(classifier, wide_dataset, tmp_path, cpu, name, imgsz):
    classifier.model.transforms = tv.Compose(CUSTOM_TRANSFORMS[name])
    classifier, samples = classifier.with_input_size(imgsz), wide_dataset.splits["val"][:1]
    checkpoint.save_checkpoint(classifier, tmp_path / "model.pt")
    expected = YOLO(tmp_path / "model.pt").predict(samples[0].image)[0].probs.data[None]
    [(scored, _)] = PredictionIterator(classifier, wide_dataset, samples, cpu, 1)
    assert_close(scored, expected, atol=1e-4, rtol=1e-4)

    loaded = checkpoint.load_checkpoint(tmp_path / "model.pt")
    export_onnx(loaded.model, tmp_path / "model.onnx", imgsz)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")

    def run_export(images):
        assert 0 <= images.min() <= images.max() <= 1
        return torch.from_numpy(session.run(None, {"images": images.numpy()})[0])

    [(exported, _)] = PredictionIterator(loaded, wide_dataset, samples, cpu, 1, run_export)
    assert_close(exported, expected, atol=1e-4, rtol=1e-4)
    assert ("preprocessing" in session.get_modelmeta().custom_metadata_map) == (name != "ultralytics_8.0")


def test_training_preserves_full_image_and_mirrors_labels(classifier, wide_dataset):
    classifier.model.transforms = tv.Compose([tv.Resize((64, 64)), tv.ToTensor()])
    transforms = get_custom_transforms(classifier.model)
    args = classifier.args | {"auto_augment": None, "erasing": 0.0, "hsv_v": 0.1}
    images = build_dataset(
        wide_dataset, wide_dataset.splits["train"], args, augment=True, transforms=transforms
    )
    torch.manual_seed(0)
    items = [images[0] for _ in range(16)]
    assert {item["cls"] for item in items} == {0, 1}
    assert all(item["img"][..., -1 if item["cls"] else 0].min() > 0.8 for item in items)


def test_normalization_is_converted_between_models(classifier, build_stock_model):
    teacher, images = build_stock_model("yolov8n-cls").model, torch.rand(1, 3, 8, 8)
    classifier.model.transforms = tv.Compose(CUSTOM_TRANSFORMS["stretch"])
    assert_close(convert_normalization(NORMALIZE(images), classifier.model, teacher), images)
    assert_close(convert_normalization(images, teacher, classifier.model), NORMALIZE(images))
