import numpy as np
import pytest
import torch
from torch.testing import assert_close
from ultralytics import YOLO

import slimsweep
from slimcore import api, stages
from slimcore.config.stage_settings import FitSettings, TrainSettings
from slimcore.data.synthetic import generate
from slimcore.pruning.level_analysis import find_removable_levels
from slimcore.pruning.transforms.level_removal import remove_deepest_stage, remove_detection_heads
from slimcore.yolo import checkpoint, topology
from slimcore.yolo.export import count_gflops
from slimcore.yolo.loss import TaskLoss

SMALL, LARGE = (0.05, 0.09), (0.75, 0.9)


@pytest.mark.parametrize(
    ("name", "remaining_levels"),
    [
        *((name, ("P3",)) for name in ("yolov3", "yolov5n", "yolov6n", "yolov8n-obb", "yolov9t", "yolov10n")),
        *((name, ("P3",)) for name in ("yolo11n-seg", "yolo12n", "yolo26n-pose", "yolov8n-ghost")),
        ("yolov3-tiny", ("P4",)),
        ("yolo11n", ("P4", "P5")),
        ("yolov8n-p2", ("P3", "P4")),
        ("yolo26n-p6", ("P3", "P4", "P5")),
    ],
)
def test_remaining_levels_keep_their_predictions(build_stock_model, name, remaining_levels):
    model, images = build_stock_model(name).model, torch.rand(1, 3, 128, 128)
    strides, gflops = topology.get_level_strides(model), count_gflops(model, 128)

    def predict_decoded():
        output = model(images)[0]
        return output[0] if isinstance(output, tuple) else output

    levels = predict_decoded().split([(128 // stride) ** 2 for stride in strides], -1)
    remove_detection_heads(model, remaining_levels)
    expected = [
        level
        for level, stride in zip(levels, strides, strict=True)
        if f"P{stride.bit_length() - 1}" in remaining_levels
    ]
    assert_close(predict_decoded(), torch.cat(expected, -1))
    assert count_gflops(model, 128) < 0.97 * gflops


@pytest.mark.parametrize(
    ("name", "remaining_levels", "should_remove_stage", "expected_strides"),
    [
        ("yolov8n", ("P4", "P5"), False, [16, 32]),
        ("yolov8n", ("P3", "P4"), True, [8, 16]),
        ("yolov8n", ("P3",), True, [8, 16]),
        ("yolov8n", ("P3",), False, [8, 32]),
        ("yolov8n-p6", ("P3", "P4", "P5"), False, [8, 16, 32, 64]),
        ("yolov8n-p6", ("P3", "P4", "P5"), True, [8, 16, 32]),
    ],
)
def test_model_stride_lists_remaining_levels_and_the_padding_that_stock_requires(
    build_stock_model, tmp_path, name, remaining_levels, should_remove_stage, expected_strides
):
    original = build_stock_model(name)
    input_stride = checkpoint.get_input_stride(original.model)
    assert not topology.has_removed_levels(original.model)
    remove_detection_heads(original.model, remaining_levels)
    if should_remove_stage:
        assert remove_deepest_stage(original.model, torch.rand(1, 3, 128, 128))
    checkpoint.save_checkpoint(original, tmp_path / "model.pt")

    stock_model = YOLO(tmp_path / "model.pt")
    assert stock_model.model.stride.tolist() == expected_strides
    # 72 rows are a multiple of 8 only. Augmentation pads to `stride.max()`, as a dynamic export does.
    stock_model.predict(np.zeros((72, 128, 3), np.uint8), imgsz=128, augment=True, verbose=False)
    loaded = checkpoint.load_checkpoint(tmp_path / "model.pt")
    assert topology.has_removed_levels(loaded.model)
    assert checkpoint.get_input_stride(loaded.model) == input_stride
    expected_assigner_stride = 32 if remaining_levels[0] == "P4" else 16
    assert TaskLoss(loaded.model, loaded.args)._criterion.assigner.stride_val == expected_assigner_stride


def test_layers_that_feed_only_a_removed_head_are_removed(build_stock_model):
    model = build_stock_model("yolov8n").model
    remove_detection_heads(model, ("P3",))
    assert [index for index, layer in enumerate(model.model) if isinstance(layer, torch.nn.Identity)] == list(
        range(16, 22)
    )


@pytest.mark.parametrize(
    ("name", "stage", "last_norm_name"),
    [
        ("yolov8n", range(7, 12), "model.9.cv2.bn"),
        ("yolo11n", range(7, 13), "model.10.cv2.bn"),
        ("yolov5n", range(7, 13), "model.10.bn"),
        ("yolov3", range(9, 19), "model.16.bn"),
    ],
)
def test_stage_with_constant_output_is_removed_exactly(
    build_stock_model, compute_outputs, name, stage, last_norm_name
):
    model = build_stock_model(name).model
    remove_detection_heads(model, ("P3",))
    model.get_submodule(last_norm_name).weight.data.zero_()
    before = compute_outputs(model)
    assert remove_deepest_stage(model, torch.rand(2, 3, 64, 64)) == "P5"
    assert all(isinstance(model.model[index], torch.nn.Identity) for index in stage)
    # YOLOv3 reads the stage with a padded convolution, so there it holds only on average.
    assert_close(compute_outputs(model), before, atol=0.5 if name == "yolov3" else 1e-3, rtol=0)


@pytest.mark.parametrize("name", ["yolov8n", "yolo26n-seg"])
def test_stage_with_a_head_is_not_removed(build_stock_model, name):
    assert remove_deepest_stage(build_stock_model(name).model, torch.rand(1, 3, 64, 64)) is None


@pytest.mark.parametrize(
    ("sizes", "class_fractions", "removed"),
    [
        ([SMALL, SMALL], None, ("P4", "P5")),
        ([LARGE, LARGE], None, ("P3",)),
        ([SMALL, LARGE], [0.98, 0.02], ()),
    ],
    ids=["only small", "only large", "a rare large class"],
)
def test_only_levels_that_no_class_requires_are_removable(tmp_path, cpu, sizes, class_fractions, removed):
    data = generate(tmp_path, train=48, val=8, imgsz=320, sizes=sizes, shares=class_fractions)
    model, dataset = api.load_model_and_dataset("yolov8n.yaml", data, imgsz=320, trust_model=False)
    model = api.run_training(
        stages.train_from_scratch(model, dataset, FitSettings(epochs=2), TrainSettings(batch=8), cpu)
    )
    level_change = find_removable_levels(model, dataset, cpu)
    if removed == ("P3",):
        assert "P3" in level_change.removed
        assert "P5" in level_change.kept
    else:
        assert (level_change.removed if level_change else ()) == removed
    if level_change:
        assert (
            320 * sizes[0][0] * 0.7
            < level_change.object_sizes[0]
            < level_change.object_sizes[1]
            < 320 * sizes[0][1] * 1.1
        )


def test_level_required_by_anchor_assignments_is_not_removable(trained_model_and_dataset, cpu):
    model, dataset = trained_model_and_dataset
    assert find_removable_levels(model, dataset, cpu).removed == ("P4",)
    for branch in (model.model.model[-1].cv2[0], model.model.model[-1].cv3[0]):
        branch[-1].weight.data.zero_()
    # P3 now predicts no class, so the assigner selects none of its anchors.
    model.model.model[-1].cv3[0][-1].bias.data.fill_(-200)
    assert find_removable_levels(model, dataset, cpu) is None


def test_ships_model_is_pruned_by_two_levels_and_one_stage(fixtures_directory, tmp_path):
    model, data = (
        fixtures_directory / "models/ships-yolov8n-obb.pt",
        fixtures_directory / "data/ships/data.yaml",
    )
    level_ratio = slimsweep.prune(model, tmp_path / "deep.pt", data=data, levels="stage", ratio=0.6).steps[0]
    report = slimsweep.prune(model, tmp_path / "p.pt", data=data, levels="stage", ratio=level_ratio)
    assert (report.levels.removed, report.levels.stage) == (("P4", "P5"), "P5")
    assert slimsweep.finetune(tmp_path / "p.pt", data, tmp_path / "f.pt", epochs=2, lr=5e-4).val.map50 > 0.85
