import pytest

from sweeps.config.schema import read_settings
from sweeps.planning import hardware_defaults, preflight, resume
from sweeps.planning.preflight import run_preflight
from sweeps.planning.resources import NodeResources
from tests.conftest import SMALL_MODEL
from tracking.records import WarmStart
from tracking.storage.sweep_directory import SweepDirectory

CPU_NODE = NodeResources(cpus=2, gpus=0)
GPU_NODE = NodeResources(cpus=16, gpus=1, query_gpu_memory_bytes=lambda: 80 << 30)
SMALL_GPU_NODE = NodeResources(cpus=16, gpus=1, query_gpu_memory_bytes=lambda: 1 << 30)


@pytest.fixture
def create_plan(trained_checkpoint_path, get_dataset_path, monkeypatch):
    # The train split has 96 images.
    monkeypatch.setattr(hardware_defaults, "MIN_STEPS_PER_EPOCH", 1)

    def create_plan(node, overrides=None, previous=None):
        inputs = {"model": trained_checkpoint_path, "data": get_dataset_path("detect")}
        return run_preflight(read_settings(None, inputs | (overrides or {})), [node], previous)

    return create_plan


def get_resolved_values(plan):
    return plan.settings.train.batch, plan.settings.finetune.lr, plan.settings.finetune.echo


@pytest.mark.parametrize(
    ("node", "overrides", "expected"),
    [
        (CPU_NODE, {}, (16, 0.004, 3)),
        (GPU_NODE, {}, (64, 0.008, 1)),
        (SMALL_GPU_NODE, {}, (16, 0.004, 1)),
        (GPU_NODE, {"train.accumulate": 4}, (16, 0.004, 1)),
        (GPU_NODE, {"train.batch": 16, "finetune.echo": 2}, (16, 0.004, 2)),
        (GPU_NODE, {"finetune.lr": 0.003}, (16, 0.003, 1)),
        (GPU_NODE, {"finetune.epochs": 5}, (16, 0.004, 1)),
        (GPU_NODE, {"search.sparsity": 0.001}, (16, 0.004, 1)),
        (GPU_NODE, {"time": "1h"}, (16, 0.004, 1)),
        (GPU_NODE, {"train.precision": "float32"}, (16, 0.004, 1)),
        (GPU_NODE, {"search.imgsz": [64, 96]}, (16, 0.004, 1)),
        (GPU_NODE, {"search.sparsity": 0}, (64, 0.008, 1)),
        (GPU_NODE, {"model": SMALL_MODEL, "imgsz": 64}, (16, 0.004, 1)),
    ],
)
def test_defaults_follow_the_hardware_and_keep_explicit_settings(create_plan, node, overrides, expected):
    assert get_resolved_values(create_plan(node, overrides)) == expected


def test_batch_size_leaves_an_epoch_enough_steps(create_plan, monkeypatch):
    monkeypatch.setattr(hardware_defaults, "MIN_STEPS_PER_EPOCH", 3)
    assert create_plan(GPU_NODE).report.batch == 32


def test_warm_start_keeps_the_batch_size_that_its_sparsities_refer_to(create_plan, monkeypatch):
    warm_start = WarmStart(source="earlier", task="detect", best_trial="t001", trials=(), batch=32)
    monkeypatch.setattr(preflight, "load_warm_start", lambda *_: warm_start)
    assert create_plan(GPU_NODE).report.batch == 32


@pytest.mark.parametrize(("first_node", "second_node"), [(CPU_NODE, GPU_NODE), (GPU_NODE, CPU_NODE)])
def test_sweep_resumes_on_other_hardware_with_its_stored_values(
    create_plan, tmp_path, first_node, second_node
):
    directory, first_plan = SweepDirectory(tmp_path), create_plan(first_node)
    previous = resume.write_sweep(directory, first_plan, None)
    second_plan = create_plan(second_node, previous=previous)
    assert get_resolved_values(second_plan) == get_resolved_values(first_plan)
    assert resume.read_resumable_sweep(directory, second_plan).id == previous.id
