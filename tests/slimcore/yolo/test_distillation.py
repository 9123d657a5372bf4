import copy
import itertools

import pytest
import torch

import slimsweep
from slimcore import api, stages
from slimcore.config.stage_settings import FinetuneSettings, PruneSettings, TrainSettings
from slimcore.errors import SlimError
from slimcore.pruning.pruner import prune_model
from slimcore.pruning.transforms.level_removal import remove_detection_heads
from slimcore.training.batch_source import iterate_training_batches
from slimcore.training.muon import Muon
from slimcore.training.recipe import Recipe
from slimcore.yolo import blocks, checkpoint
from slimcore.yolo.distillation import Teacher, compute_distillation_loss
from slimcore.yolo.images import scale_augmentation


def compute_distance(student, base, images):
    teacher_outputs = Teacher(base, student, images.device, torch.float32)(images)
    with blocks.enable_all_branches(student):
        return float(compute_distillation_loss(student(images), teacher_outputs))


@pytest.mark.parametrize(
    "name",
    ["yolov8n", "yolo11n-seg", "yolov8n-pose", "yolo26n-obb", "yolo26n-pose", "yolo26n-seg", "yolov8n-cls"],
)
def test_distillation_loss_is_near_zero_for_teacher_copy(name, build_stock_model):
    base, images = (
        build_stock_model(name).model,
        torch.rand(8, 3, 64, 64, generator=torch.Generator().manual_seed(0)),
    )
    identical = copy.deepcopy(base)
    if "cls" not in name:
        remove_detection_heads(identical, ("P3",))
    perturbed = copy.deepcopy(identical)
    perturbed.model[1].conv.weight.data.normal_(0, 0.1)
    assert compute_distance(identical, base, images) == pytest.approx(
        0, abs=0.02 * compute_distance(perturbed, base, images)
    )


def test_distillation_reduces_distance_to_teacher(trained_model_and_dataset, cpu):
    original, dataset = trained_model_and_dataset
    pruned, _ = prune_model(original, PruneSettings(ratio=0.6))
    recipe = Recipe(optimizer="sgd", lr=0, epochs=1, images=96, train=TrainSettings(batch=64, seed=9))
    images = next(iterate_training_batches(dataset, original.args, recipe, cpu))["img"]
    distilled, undistilled = (
        api.run_training(
            stages.finetune_model(
                pruned,
                dataset,
                FinetuneSettings(epochs=10, distill=weight),
                TrainSettings(),
                cpu,
                base=original,
            )
        )
        for weight in (1, 0)
    )
    assert compute_distance(distilled.model, original.model, images) < 0.8 * compute_distance(
        undistilled.model, original.model, images
    )


def test_echoing_preserves_step_count_and_separates_repeats(trained_model_and_dataset, cpu):
    original, dataset = trained_model_and_dataset
    recipe = Recipe(
        optimizer="sgd", lr=0, epochs=4, images=96, train=TrainSettings(batch=2), echo=3, augment=0
    )
    checksums = [
        batch["img"].sum().item() for batch in iterate_training_batches(dataset, original.args, recipe, cpu)
    ]
    assert (len(checksums), len(set(checksums))) == (recipe.steps, recipe.steps // 3)
    assert all(a != b for a, b in itertools.pairwise(checksums))


@pytest.mark.parametrize(
    ("scale", "expected"), [(0.5, 0.25), ((0.5, 2.0), (0.75, 1.5)), ([0.5, 2.0], (0.75, 1.5))]
)
def test_scale_augmentation_accepts_scalar_and_range_zoom(trained_model_and_dataset, cpu, scale, expected):
    original, dataset = trained_model_and_dataset
    original.args["scale"] = scale
    assert scale_augmentation(original.args, 0.5)["scale"] == expected
    api.run_training(
        stages.finetune_model(original, dataset, FinetuneSettings(epochs=1), TrainSettings(), cpu)
    )


@pytest.mark.parametrize("shape", [(16, 8, 3, 3), (64, 16, 1, 1)])
def test_muon_update_has_uniform_singular_values(shape):
    torch.manual_seed(0)
    conv_weight = torch.nn.Parameter(torch.zeros(shape).contiguous(memory_format=torch.channels_last))
    conv_weight.grad = torch.randn_like(conv_weight) * torch.logspace(0, -1, shape[0]).view(-1, 1, 1, 1)
    Muon([conv_weight], lr=1, momentum=0.9, dtype=torch.float32).step()
    singular_values = torch.linalg.svdvals(conv_weight.detach().flatten(1))
    assert singular_values.max() < 2 * singular_values.min()
    assert (conv_weight * conv_weight.grad).sum() < 0
    assert conv_weight.detach().square().mean().sqrt() == pytest.approx(0.2, rel=0.25)


def test_teacher_with_different_head_is_rejected(
    trained_checkpoint_path, get_dataset_path, build_stock_model, tmp_path
):
    checkpoint.save_checkpoint(build_stock_model("yolov8n-obb"), tmp_path / "other.pt")
    with pytest.raises(SlimError, match="teacher's head does not match"):
        slimsweep.finetune(
            trained_checkpoint_path,
            get_dataset_path("detect"),
            tmp_path / "t.pt",
            teacher=tmp_path / "other.pt",
        )
