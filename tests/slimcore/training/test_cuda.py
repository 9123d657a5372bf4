import copy

import pytest
import torch

from slimcore import api, stages
from slimcore.config.stage_settings import (
    FinetuneSettings,
    PruneSettings,
    PruningScopeSettings,
    SparseSettings,
    TrainSettings,
)
from slimcore.hardware import Hardware
from slimcore.pruning.level_analysis import find_removable_levels
from slimcore.pruning.pruner import PruningContext, prune_model
from slimcore.training.augmentation import device_batches, image_pool
from slimcore.training.batch_size import find_max_batch_size
from slimcore.training.batch_source import iterate_training_batches
from slimcore.training.loop import train_model
from slimcore.training.recipe import Recipe
from slimcore.training.state import TrainingState

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture
def gpu():
    return Hardware.acquire("cuda", 3)


@pytest.fixture
def replays(monkeypatch):
    """The graph of each replay."""
    graphs, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(
        torch.cuda.CUDAGraph, "replay", lambda graph: (graphs.append(id(graph)), replay(graph))
    )
    return graphs


@pytest.mark.parametrize(
    ("precision", "cuda_graph", "criterion"),
    [
        ("auto", True, "fisher"),
        ("float16", True, "fisher"),
        ("float32", True, "gamma"),
        ("float16", False, "gamma"),
    ],
)
def test_pipeline_runs_on_gpu_and_scores_as_on_cpu(
    trained_model_and_dataset, gpu, cpu, replays, precision, cuda_graph, criterion
):
    start, dataset = trained_model_and_dataset
    training = TrainSettings(precision=precision, cuda_graph=cuda_graph)
    sparse = api.run_training(
        stages.sparsify_model(start, dataset, SparseSettings(epochs=8), PruningScopeSettings(), training, gpu)
    )
    settings = PruneSettings(ratio=0.3, levels="heads", criterion=criterion)
    pruned, _ = prune_model(
        sparse,
        settings,
        PruningContext(
            removable_levels=find_removable_levels(start, dataset, gpu),
            dataset=dataset,
            hardware=gpu,
            training=training,
        ),
    )
    finetuned = api.run_training(
        stages.finetune_model(pruned, dataset, FinetuneSettings(epochs=40), training, gpu, base=start)
    )
    on_gpu, on_cpu = (
        stages.evaluate_model(finetuned, dataset, hardware).val.map50 for hardware in (gpu, cpu)
    )
    assert len(replays) == (6 * (8 + 40) - 4 if cuda_graph else 0)
    assert on_gpu > 0.6
    assert on_gpu == pytest.approx(on_cpu, abs=0.01)


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("yolo26n-obb", "obb"),
        ("yolo26n-seg", "segment"),
        ("yolo26n-pose", "pose"),
        ("yolo11n-cls", "classify"),
    ],
)
def test_every_task_learns_in_a_cuda_graph(get_dataset_path, gpu, replays, name, task):
    start, dataset = api.load_model_and_dataset(
        f"{name}.yaml", get_dataset_path(task), imgsz=64, trust_model=False
    )
    progress_reports, settings = [], FinetuneSettings(epochs=8, distill=0.01)
    api.run_training(
        stages.finetune_model(start, dataset, settings, TrainSettings(), gpu, base=start),
        progress_reports.append,
    )
    first, *_, last = (
        point.values.get("loss") or point.values["cls_loss"] for point in progress_reports[-1].curve
    )
    assert last < first
    assert len(replays) == 6 * 8 - 2


@pytest.mark.parametrize(("optimizer", "accumulate"), [("muon", 1), ("sgd", 2)])
def test_a_cuda_graph_updates_the_weights_as_eager_steps_do(
    trained_model_and_dataset, gpu, replays, optimizer, accumulate
):
    start, dataset = trained_model_and_dataset
    changes = []
    for cuda_graph in (True, False):
        training = TrainSettings(precision="float32", batch=8, accumulate=accumulate, cuda_graph=cuda_graph)
        recipe = Recipe(optimizer=optimizer, lr=1e-4, epochs=1, images=96, train=training, distill=1)
        result = api.run_training(train_model(start, dataset, recipe, gpu, teacher=start.model)).model
        before, after = (torch.nn.utils.parameters_to_vector(x.parameters()) for x in (start.model, result))
        changes.append(after - before)
    assert replays
    assert (changes[0] - changes[1]).norm() < 0.1 * changes[1].norm()


def test_a_crowded_batch_gets_its_own_graph(trained_model_and_dataset, gpu, replays):
    start, dataset = trained_model_and_dataset
    recipe = Recipe(optimizer="sgd", lr=0, epochs=1, images=96, train=TrainSettings(batch=4))
    batch, learner = (
        next(iterate_training_batches(dataset, start.args, recipe, gpu)),
        TrainingState(start, recipe, gpu),
    )
    crowded = batch | {key: batch[key].repeat_interleave(65, 0) for key in ("batch_idx", "cls", "bboxes")}
    losses = [float(learner.run_step([each])["box_loss"]) for each in (batch, crowded) * 3]
    assert len(set(replays)) == 2
    assert losses[4:] == pytest.approx(losses[:2], rel=0.05)


class SynchronizingActivation(torch.nn.Module):
    def __init__(self, is_detectable):
        super().__init__()
        self.is_detectable = is_detectable

    def forward(self, x):
        if self.is_detectable:
            x.sum().item()
        else:
            torch.cuda.synchronize()
        return torch.nn.functional.silu(x)


@pytest.mark.parametrize("is_detectable", [True, False])
def test_a_model_that_cannot_be_captured_trains_eagerly(
    trained_model_and_dataset, gpu, replays, caplog, is_detectable
):
    start, dataset = trained_model_and_dataset
    custom = copy.deepcopy(start)
    custom.model.model[1].act = SynchronizingActivation(is_detectable)
    settings = FinetuneSettings(epochs=4, lr=1e-4)
    finetuned = api.run_training(
        stages.finetune_model(custom, dataset, settings, TrainSettings(), gpu, base=start)
    )
    assert "Training runs eagerly" in caplog.text
    assert not replays
    assert stages.evaluate_model(finetuned, dataset, gpu).val.map50 > 0.6
    api.run_training(stages.finetune_model(start, dataset, settings, TrainSettings(), gpu))
    assert replays


@pytest.mark.parametrize("is_saved_on_gpu", [True, False])
def test_a_graphed_run_resumes(trained_model_and_dataset, gpu, cpu, replays, tmp_path, is_saved_on_gpu):
    recipe = Recipe(optimizer="muon", lr=1e-4, epochs=4, images=96, train=TrainSettings())
    state, progress_reports = tmp_path / "resume.pt", []
    interrupted = train_model(
        *trained_model_and_dataset, recipe, gpu if is_saved_on_gpu else cpu, resume=state, save_every=0
    )
    next(progress for progress in interrupted if len(progress.curve) == 2)
    interrupted.close()
    replays.clear()
    api.run_training(
        train_model(*trained_model_and_dataset, recipe, gpu, resume=state), progress_reports.append
    )
    assert len(replays) == 2 * 6 - 2
    assert progress_reports[-1].curve[-1].values["map50"] > 0.6


@pytest.mark.parametrize("slot_count", [96, 32])
def test_the_compiled_renderer_matches_the_cpu(trained_model_and_dataset, gpu, cpu, monkeypatch, slot_count):
    monkeypatch.setattr(device_batches, "MIN_COMPILED_PIXELS", 0)
    monkeypatch.setattr(image_pool, "count_pool_slots", lambda *_: slot_count)
    start, dataset = trained_model_and_dataset
    args = start.args | {"mixup": 0.5, "degrees": 20.0}
    recipe = Recipe(optimizer="sgd", lr=0, epochs=2, images=96, train=TrainSettings(augmentation="device"))
    on_gpu, on_cpu = (
        torch.cat([batch["img"].cpu() for batch in iterate_training_batches(dataset, args, recipe, hardware)])
        for hardware in (gpu, cpu)
    )
    assert (on_gpu - on_cpu).abs().mean() < 1e-4


def test_batch_size_is_halved_until_it_fits(get_dataset_path, gpu):
    start, dataset = api.load_model_and_dataset(
        "yolov8n.yaml", get_dataset_path("detect"), imgsz=1024, trust_model=False
    )
    torch.cuda.set_per_process_memory_fraction(2.5e9 / torch.cuda.mem_get_info()[1])
    try:
        assert find_max_batch_size(start, dataset, TrainSettings(batch=32), gpu) in {2, 4, 8}
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
