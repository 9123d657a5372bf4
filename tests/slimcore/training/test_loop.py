import copy
import dataclasses
import itertools
import subprocess
import sys

import psutil
import pytest
import torch
from torch.testing import assert_close

from slimcore import api, stages
from slimcore.config.stage_settings import FitSettings, PruneSettings, TrainSettings
from slimcore.errors import SlimError
from slimcore.hardware import Hardware
from slimcore.pruning.pruner import prune_model
from slimcore.training.batch_source import iterate_training_batches
from slimcore.training.loop import train_model
from slimcore.training.recipe import Recipe
from slimcore.training.state import TrainingState
from slimcore.yolo.checkpoint import compute_shape_digest, compute_weights_digest
from slimcore.yolo.loss import TaskLoss


def create_recipe(**overrides):
    return Recipe(
        **{"optimizer": "adamw", "lr": 0.002, "epochs": 2, "images": 96, "train": TrainSettings()} | overrides
    )


def test_training_starts_from_the_pruned_weights_and_preserves_their_shapes(trained_model_and_dataset, cpu):
    start, dataset = trained_model_and_dataset
    pruned, _ = prune_model(start, PruneSettings())
    digest = compute_weights_digest(pruned.model)
    assert compute_weights_digest(TrainingState(copy.deepcopy(pruned), create_recipe(), cpu).model) == digest
    tuned = api.run_training(train_model(pruned, dataset, create_recipe(), cpu))
    assert (
        compute_shape_digest(tuned.model)
        == compute_shape_digest(pruned.model)
        != compute_shape_digest(start.model)
    )
    assert compute_weights_digest(tuned.model) != digest == compute_weights_digest(pruned.model)


def test_resumed_run_repeats_no_epoch_and_matches_an_uninterrupted_run(
    trained_model_and_dataset, cpu, tmp_path
):
    start, dataset = trained_model_and_dataset
    pruned, _ = prune_model(start, PruneSettings())
    # Without random augmentation the two runs train on identical pixels.
    pruned.args.update(
        dict.fromkeys(["mosaic", "scale", "translate", "fliplr", "hsv_h", "hsv_s", "hsv_v"], 0.0)
    )
    recipe, resume_path = create_recipe(epochs=3), tmp_path / "resume.pt"
    uninterrupted = api.run_training(train_model(pruned, dataset, recipe, cpu))
    interrupted = train_model(pruned, dataset, recipe, cpu, resume=resume_path, save_every=0)
    next(progress for progress in interrupted if len(progress.curve) == 2)
    interrupted.close()
    progress_events = []
    resumed = api.run_training(
        train_model(pruned, dataset, recipe, cpu, resume=resume_path), progress_events.append
    )
    assert progress_events[0].completed_fraction == pytest.approx(13 / 18)
    assert [point.epoch for point in progress_events[-1].curve] == [1, 2, 3]
    assert_close(resumed.model.state_dict(), uninterrupted.model.state_dict())


@pytest.mark.parametrize("epochs", [1, 7, 300])
def test_schedule_scales_with_the_epoch_count(epochs):
    recipe = create_recipe(epochs=epochs, lr=0.004, images=640)
    rates = [recipe.get_learning_rate(step) for step in range(recipe.steps)]
    assert rates[0] <= 0.002
    assert max(rates) == pytest.approx(0.004, rel=0.06)
    assert rates[-1] < 0.0002
    assert 0.8 * epochs <= recipe.mosaic_epoch_count <= epochs


def test_optimizer_uses_the_stage_settings_and_ignores_the_checkpoint_args(trained_model_and_dataset, cpu):
    start, dataset = trained_model_and_dataset
    start.args.update(batch=512, optimizer="auto", lr0=0.5, nbs=64)
    progress_events = []
    api.run_training(
        stages.train_from_scratch(
            start, dataset, FitSettings(epochs=1, lr=0.003), TrainSettings(batch=8), cpu
        ),
        progress_events.append,
    )
    assert progress_events[0].completed_fraction == 1 / 12
    assert progress_events[-1].curve[0].values["lr"] == pytest.approx(0.003 * (1 - 0.99 * 11 / 12))


def test_default_epoch_count_decreases_with_dataset_size():
    sizes = [100, 640, 15_000, 1_000_000]
    epochs = [FitSettings().resolve_epochs("finetune", images) for images in sizes]
    assert epochs == [100, 80, 23, 12]


def test_divergence_raises_an_error_with_the_epoch(trained_model_and_dataset, cpu):
    start, dataset = trained_model_and_dataset
    with pytest.raises(SlimError, match="NaN in epoch 1"):
        api.run_training(train_model(start, dataset, create_recipe(lr=1e30), cpu))


@pytest.mark.parametrize(
    ("name", "task"),
    [
        *(("yolov8n", "detect"), ("yolov10n", "detect"), ("yolo26n", "detect"), ("yolov8n-obb", "obb")),
        *(("yolo11n-seg", "segment"), ("yolo26n-seg", "segment"), ("yolo26n-pose", "pose")),
        *(("yolo26n-obb", "obb"), ("yolov8n-pose", "pose"), ("yolo11n-cls", "classify")),
    ],
)
def test_loss_matches_ultralytics_in_every_epoch(name, task, get_dataset_path, cpu):
    from ultralytics.cfg import get_cfg

    start, dataset = api.load_model_and_dataset(
        f"{name}.yaml", get_dataset_path(task), imgsz=64, trust_model=False
    )
    recipe = create_recipe(epochs=3, train=TrainSettings(batch=4, precision="float32"))
    batch = next(iterate_training_batches(dataset, start.args, recipe, cpu))
    stock_model = copy.deepcopy(start.model).train()
    stock_model.args = get_cfg(overrides={"epochs": 3})
    state, values = TrainingState(start, recipe, cpu), []
    for _ in range(3):
        values.append(state.loss(state.model(batch["img"]), batch)[0].item())
        assert values[-1] == pytest.approx(stock_model(batch)[0].sum().item(), rel=1e-3)
        state.loss.on_epoch_end()
        getattr(stock_model.criterion, "update", lambda: None)()
    assert (values[0] != values[-1]) == name.startswith(("yolov10", "yolo26"))


def test_loop_calls_on_epoch_end_once_per_epoch(trained_model_and_dataset, cpu, monkeypatch):
    call_counter = itertools.count()
    monkeypatch.setattr(TaskLoss, "on_epoch_end", lambda _: next(call_counter))
    api.run_training(train_model(*trained_model_and_dataset, create_recipe(epochs=3), cpu))
    assert next(call_counter) == 3


def test_training_and_evaluation_preserve_the_thread_limit(trained_model_and_dataset):
    torch.set_num_threads(2)
    hardware = Hardware.acquire("cpu", 1)
    stages.evaluate_model(
        api.run_training(train_model(*trained_model_and_dataset, create_recipe(epochs=1), hardware)),
        trained_model_and_dataset[1],
        hardware,
    )
    assert torch.get_num_threads() == 1


def test_closing_a_run_stops_its_loader_processes(trained_model_and_dataset, cpu):
    before = set(psutil.Process().children())
    training_run = train_model(*trained_model_and_dataset, create_recipe(), dataclasses.replace(cpu, cores=6))
    next(training_run)
    assert set(psutil.Process().children()) - before
    training_run.close()
    assert not set(psutil.Process().children()) - before


UNGUARDED_SCRIPT = """
import sys, torch
from slimcore import api, stages
from slimcore.hardware import Hardware
from slimcore.config.stage_settings import FitSettings, TrainSettings
from slimcore.yolo.validation import evaluate_accuracy

print("started", flush=True)
start, dataset = api.load_model_and_dataset(*sys.argv[1:], imgsz=None, trust_model=False)
hardware = Hardware(device=torch.device("cpu"), cores=6)
assert hardware.loader_worker_count
torch.set_num_threads(1)
training = stages.train_from_scratch(start, dataset, FitSettings(epochs=1), TrainSettings(), hardware)
tuned = api.run_training(training)
evaluate_accuracy(tuned, dataset, "train", hardware)
"""


def test_loader_processes_do_not_reexecute_the_main_script(
    trained_checkpoint_path, get_dataset_path, tmp_path
):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    command = [sys.executable, tmp_path / "script.py", trained_checkpoint_path, get_dataset_path("detect")]
    assert subprocess.check_output(command, text=True).count("started") == 1


@pytest.mark.parametrize(
    ("device", "has_bfloat16", "expected"),
    [
        ("cpu", True, torch.bfloat16),
        ("cpu", False, torch.float32),
        ("cuda", True, torch.bfloat16),
        ("cuda", False, torch.float16),
    ],
)
def test_select_dtype_depends_on_bfloat16_support(monkeypatch, device, has_bfloat16, expected):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bfloat16)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bfloat16)
    assert Hardware(device=torch.device(device), cores=1).select_dtype() == expected


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_loss_scaler_is_enabled_only_for_float16(trained_model_and_dataset, cpu, precision):
    state = TrainingState(
        trained_model_and_dataset[0], create_recipe(train=TrainSettings(precision=precision)), cpu
    )
    assert state.scaler.is_enabled() == (precision == "float16")
