import pytest
import torch
from torch.testing import assert_close

from slimcore import api, stages
from slimcore.config.stage_settings import PruningScopeSettings, SparseSettings, TrainSettings
from slimcore.plugins import SCHEDULES
from slimcore.pruning.pruner import analyze_prunable_channels
from slimcore.training.batch_source import iterate_training_batches
from slimcore.training.recipe import Recipe
from slimcore.training.sparsity import SparsityPenalty
from slimcore.training.state import TrainingState


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [1, 1, 1, 1]),
        ("linear", [1, 0.775, 0.55, 0.1]),
        ("cosine", [1, 0.8682, 0.55, 0.1]),
        ("step", [1, 1, 0.01, 0.01]),
    ],
)
def test_builtin_schedule_factors(schedule, expected):
    assert [SCHEDULES[schedule](progress) for progress in (0, 0.25, 0.5, 1)] == pytest.approx(
        expected, abs=1e-4
    )


def test_schedule_scales_only_gamma_and_exempt_layers_are_not_penalized(build_stock_model):
    model = build_stock_model("yolov8n").model
    channels = analyze_prunable_channels(model, PruningScopeSettings(exempt=("model.0",)))[1].channels
    norm = model.model[1].bn
    norm.weight.data[0] *= -1
    penalty = SparsityPenalty(model, channels, sparsity=0.01, schedule="linear", beta_factor=10)
    penalty.set_progress(0.5)
    penalty.add_to_gradients()
    assert_close(norm.weight.grad, 0.0055 * norm.weight.sign())
    assert_close(norm.bias.grad, 0.1 * norm.bias.sign())
    assert model.model[0].bn.weight.grad is None


@pytest.mark.parametrize(("scale", "accumulate"), [(1, 1), (65536, 1), (1, 4), (65536, 4)])
def test_penalty_is_not_scaled_accumulated_or_clipped(trained_model_and_dataset, cpu, scale, accumulate):
    checkpoint, dataset = trained_model_and_dataset
    training = TrainSettings(batch=4, accumulate=accumulate, precision="float32")
    recipe = Recipe(optimizer="sgd", lr=0.01, epochs=1, images=16, train=training)
    channels = analyze_prunable_channels(checkpoint.model, PruningScopeSettings())[1].channels
    # Over all prunable channels, this penalty's norm far exceeds the gradient clipping limit.
    training_state = TrainingState(
        checkpoint,
        recipe,
        cpu,
        lambda model: SparsityPenalty(model, channels, sparsity=2, schedule="constant", beta_factor=0),
    )
    training_state.scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    training_state.loss = lambda outputs, _: (0 * outputs["scores"].sum(), {})
    gamma = training_state.model.model[0].bn.weight
    before = gamma.detach().clone()
    training_state.run_step(
        [next(iterate_training_batches(dataset, checkpoint.args, recipe, cpu))] * accumulate
    )
    assert_close(before - gamma, 0.01 * 2 * 1.9 * before.sign())


def test_skipped_first_step_leaves_zero_momentum(trained_model_and_dataset, cpu):
    checkpoint, dataset = trained_model_and_dataset
    recipe = Recipe(optimizer="sgd", lr=0.01, epochs=1, images=96, train=TrainSettings(precision="float32"))
    training_state = TrainingState(checkpoint, recipe, cpu)
    training_state.scaler = torch.amp.GradScaler("cpu", init_scale=3e38)
    training_state.run_step([next(iterate_training_batches(dataset, checkpoint.args, recipe, cpu))])
    (optimizer,) = training_state.optimizers
    assert optimizer.state
    assert not any(state["momentum_buffer"].any() for state in optimizer.state.values())


# In 3 epochs, the task loss has too few steps to keep any γ from reaching zero in the last one.
@pytest.mark.parametrize(
    ("epochs", "schedule", "accurate_validation_count"), [(3, "linear", 2), (12, "step", 4)]
)
def test_default_coefficient_shrinks_gamma_and_the_model_still_detects(
    trained_model_and_dataset, cpu, epochs, schedule, accurate_validation_count
):
    checkpoint, dataset = trained_model_and_dataset
    settings, progress_updates = SparseSettings(epochs=epochs, schedule=schedule), []
    sparse = api.run_training(
        stages.sparsify_model(checkpoint, dataset, settings, PruningScopeSettings(), TrainSettings(), cpu),
        progress_updates.append,
    )
    gammas = torch.cat(
        [module.weight for module in sparse.model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    ).abs()
    assert gammas.median() < 0.3 * stages.compute_median_gamma(checkpoint.model)
    assert progress_updates[-1].curve[-1].values["gamma_small"] == pytest.approx(
        float((gammas < 0.01).float().mean())
    )
    scores = [point.values["map50"] for point in progress_updates[-1].curve if "map50" in point.values]
    assert min(scores[:accurate_validation_count]) > 0.7
