import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close
from typer.testing import CliRunner
from ultralytics import YOLO
from ultralytics.utils import DEFAULT_CFG_DICT

import slimsweep
from slimcore import api
from slimcore.config.base import SettingError
from slimcore.data.dataset import DatasetRequirements
from slimcore.data.reader import read_dataset
from slimcore.data.synthetic import generate
from slimcore.latency import client
from slimcore.pruning.level_analysis import _compute_level_assignments, _compute_object_sizes
from slimcore.yolo.checkpoint import load_checkpoint, save_checkpoint
from slimcore.yolo.examples import _convert_predictions
from slimcore.yolo.export import count_gflops, export_onnx
from slimcore.yolo.images import build_dataset
from slimcore.yolo.validation import PredictionIterator, evaluate_accuracy
from slimsweep.cli import app

RIGID_AUGMENTATION = dict.fromkeys(["scale", "translate", "fliplr", "hsv_h", "hsv_s", "hsv_v"], 0.0)


def create_dataset(directory, image_shape, task="detect"):
    data = generate(directory, task=task, train=8, val=2, test=0)
    for file in directory.rglob("*.jpg"):
        Image.open(file).resize(image_shape[::-1]).save(file)
    return data


def build_images(dataset, imgsz, *, augment, **settings):
    args = DEFAULT_CFG_DICT | RIGID_AUGMENTATION | settings | {"imgsz": imgsz}
    return build_dataset(dataset, dataset.splits["train"], args, augment=augment)


@pytest.mark.parametrize("image_shape", [(96, 256), (128, 128), (256, 64)])
@pytest.mark.parametrize("imgsz", [(64, 128), (128, 64)])
def test_training_images_equal_inference_letterbox(tmp_path, image_shape, imgsz):
    dataset = read_dataset(create_dataset(tmp_path, image_shape), DatasetRequirements(task="detect"))
    training = build_images(dataset, imgsz, augment=True, mosaic=0.0)[0]
    inference = build_images(dataset, imgsz, augment=False)[0]
    assert training["img"].shape == (3, *imgsz)
    assert_close(training["img"], inference["img"])
    assert_close(training["bboxes"], inference["bboxes"])
    longer_sides = (inference["bboxes"][:, 2:] * torch.tensor(imgsz[::-1])).amax(1)
    assert longer_sides.tolist() == pytest.approx(
        _compute_object_sizes(dataset.splits["train"][0], imgsz), 1e-4
    )


@pytest.mark.parametrize("imgsz", [(32, 256), (256, 32)])
@pytest.mark.parametrize("settings", [{}, {"copy_paste": 1.0, "copy_paste_mode": "mixup", "cutmix": 1.0}])
def test_mosaic_fills_rectangular_input(tmp_path, imgsz, settings):
    dataset = read_dataset(create_dataset(tmp_path, imgsz, "segment"), DatasetRequirements(task="segment"))
    images = build_images(dataset, imgsz, augment=True, **settings)
    random.seed(0), np.random.seed(0)
    batch = images.collate_fn([images[index] for index in range(8)])
    assert batch["img"].shape == (8, 3, *imgsz)
    assert batch["masks"].shape[1:] == (imgsz[0] // 4, imgsz[1] // 4)
    assert (batch["img"] == 114).all(1).float().mean() < 0.01


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("yolov8n", "detect"),
        ("yolov8n-seg", "segment"),
        ("yolov8n-pose", "pose"),
        ("yolov8n-obb", "obb"),
        ("yolov8n-cls", "classify"),
    ],
)
def test_stock_predict_feeds_saved_model_the_scored_input(tmp_path, cpu, name, task):
    data, path = create_dataset(tmp_path / "data", (128, 192), task), tmp_path / "model.pt"
    slimsweep.finetune(f"{name}.yaml", data, path, imgsz=[64, 96], epochs=1, device="cpu")
    model, dataset = api.load_model_and_dataset(path, data, imgsz=None, trust_model=False)
    assert model.imgsz == model.trained_imgsz == (64, 96)
    samples = dataset.splits["val"][:1]
    [(_, batch)] = PredictionIterator(model, dataset, samples, cpu, 1)

    stock = YOLO(path)
    stock.predict(str(samples[0].image), device="cpu", verbose=False)
    assert_close(
        stock.predictor.preprocess([np.array(Image.open(samples[0].image))[..., ::-1]]),
        batch["img"],
        atol=0.02,
        rtol=0,
    )


def test_pruned_model_keeps_shape_and_export_scores_as_reported(
    trained_checkpoint_path, get_dataset_path, tmp_path, cpu
):
    data, path, teacher = get_dataset_path("detect"), tmp_path / "tuned.pt", trained_checkpoint_path
    slimsweep.prune(teacher, tmp_path / "pruned.pt", data=data, imgsz=(64, 96), ratio=0.1, criterion="fisher")
    result = slimsweep.finetune(
        tmp_path / "pruned.pt",
        data,
        path,
        teacher=teacher,
        epochs=1,
        lr=1e-4,
        augmentation="device",
        device="cpu",
    )
    model = load_checkpoint(path)
    assert model.imgsz == (64, 96)
    assert result.gflops == pytest.approx(1.5 * count_gflops(model.model, 64))

    export_onnx(model.model, tmp_path / "model.onnx", model.imgsz)
    stock = YOLO(tmp_path / "model.onnx")
    stock.predict(np.zeros((50, 50, 3), np.uint8), verbose=False)
    assert list(stock.predictor.imgsz) == [64, 96]
    dataset = api.load_model_and_dataset(path, data, imgsz=None, trust_model=False)[1]
    backend = stock.predictor.model
    exported = evaluate_accuracy(
        model, dataset, "val", cpu, 1, forward=lambda images: backend(images.contiguous())
    )
    assert result.val.map50 > 0.5
    assert exported.map50_95 == pytest.approx(result.val.map50_95, abs=0.002)


def test_level_assignments_use_rectangular_grid(trained_model_and_dataset, cpu):
    model, dataset = trained_model_and_dataset
    samples = dataset.splits["val"][:4]
    classes, assignments = _compute_level_assignments(
        model.with_input_size([64, 128]), dataset, samples, cpu, 4
    )
    assert len(classes) == sum(len(sample.classes) for sample in samples)
    assert assignments.any(1).all()


def test_example_predictions_exclude_padding(trained_model_and_dataset):
    sample = trained_model_and_dataset[1].splits["val"][0]
    prediction = {"bboxes": np.array([[32.0, 0, 96, 32]]), "cls": [0], "conf": [1]}
    [detection] = _convert_predictions(prediction, sample, (64, 128))
    assert detection.outline == "0,0 1000,0 1000,500 0,500"


def test_square_replaces_stored_rectangle(trained_model_and_dataset, tmp_path):
    save_checkpoint(trained_model_and_dataset[0].with_input_size([64, 96]), tmp_path / "wide.pt")
    save_checkpoint(load_checkpoint(tmp_path / "wide.pt").with_input_size([96, 96]), tmp_path / "square.pt")
    assert (
        YOLO(tmp_path / "square.pt").overrides["imgsz"] == load_checkpoint(tmp_path / "square.pt").imgsz == 96
    )


@pytest.mark.parametrize(
    ("imgsz", "message"), [([180, 320], r"Use \[192, 320\]\."), ([3, 64, 64], "imgsz: .* not an input size")]
)
def test_invalid_input_size_is_rejected(trained_model_and_dataset, imgsz, message):
    with pytest.raises(SettingError, match=message):
        trained_model_and_dataset[0].with_input_size(imgsz)


@pytest.mark.parametrize(("imgsz", "expects_warning"), [([96, 64], True), ([64, 96], False), (64, False)])
def test_transposed_input_size_logs_warning(
    trained_checkpoint_path, tmp_path, caplog, imgsz, expects_warning
):
    data = create_dataset(tmp_path, (64, 96))
    api.load_model_and_dataset(trained_checkpoint_path, data, imgsz=imgsz, trust_model=False)
    assert ("Did you mean [64, 96]?" in caplog.text) == expects_warning


def test_imgsz_flag_accepts_height_and_width(trained_checkpoint_path, tmp_path):
    arguments = ["prune", "--model", str(trained_checkpoint_path), "--out", str(tmp_path / "pruned.pt")]
    rejected = CliRunner().invoke(app, [*arguments, "--imgsz", "64,"])
    assert rejected.exit_code == 2
    assert "is not an input size" in rejected.output
    assert CliRunner().invoke(app, [*arguments, "--imgsz", "64,96"]).exit_code == 0
    assert load_checkpoint(tmp_path / "pruned.pt").imgsz == (64, 96)


def test_latency_interleaves_models_at_their_own_shapes(
    trained_model_and_dataset, trained_checkpoint_path, tmp_path, monkeypatch
):
    save_checkpoint(trained_model_and_dataset[0].with_input_size([32, 96]), tmp_path / "wide.pt")
    monkeypatch.setattr(client, "BENCHMARK_DURATION_S", 0.05)
    collect_samples, shapes = client.TargetClient.collect_samples, []

    def record_shapes(self, models):
        shapes.append([model.input_shape[2:] for model in models])
        return collect_samples(self, models)

    monkeypatch.setattr(client.TargetClient, "collect_samples", record_shapes)
    assert slimsweep.latency(tmp_path / "wide.pt", base=trained_checkpoint_path).median_ms > 0
    assert shapes[-1] == [[64, 64], [32, 96]]
