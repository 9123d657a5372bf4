"""What a CUDA graph requires of a step, checked on the CPU."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from slimcore import api
from slimcore.config.stage_settings import PruningScopeSettings, TrainSettings
from slimcore.pruning.pruner import analyze_prunable_channels
from slimcore.training.batch_source import iterate_training_batches
from slimcore.training.fast_forward import create_fast_forward
from slimcore.training.recipe import Recipe
from slimcore.training.sparsity import SparsityPenalty
from slimcore.training.state import TrainingState
from slimcore.yolo.static_loss.loss import StaticLoss

aten = torch.ops.aten


class OperatorRecorder(TorchDispatchMode):
    """Records each operator with its shapes and scalars, and those that would synchronize a GPU."""

    def __init__(self):
        super().__init__()
        self.calls, self.synchronizing_operators = [], set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        is_dynamic = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(operator.tags)
        if operator is aten.index.Tensor:
            is_dynamic = any(index is not None and index.dtype == torch.bool for index in args[1])
        # A tensor made from a Python list has to be copied to a GPU.
        if is_dynamic or (operator is aten.lift_fresh.default and args[0].ndim):
            self.synchronizing_operators.add(str(operator))
        if operator.namespace == "aten":
            self.calls.append(f"{operator} {tree_map_only(torch.Tensor, lambda x: tuple(x.shape), args)}")
        return operator(*args, **(kwargs or {}))


def record_steps(name, dataset_path, hardware, *, is_sparse=False, is_static=True):
    start, dataset = api.load_model_and_dataset(f"{name}.yaml", dataset_path, imgsz=64, trust_model=False)
    training = TrainSettings(batch=2, precision="float32")
    optimizer = "sgd" if is_sparse else "muon"
    recipe = Recipe(optimizer=optimizer, lr=0.01, epochs=3, images=96, train=training, distill=1)

    def create_penalty(model):
        channels = analyze_prunable_channels(model, PruningScopeSettings())[1].channels
        return SparsityPenalty(model, channels, sparsity=0.01, schedule="linear", beta_factor=1)

    teacher = None if is_sparse else copy.deepcopy(start.model)
    state = TrainingState(start, recipe, hardware, create_penalty if is_sparse else None, teacher)
    if is_static:
        state.loss = StaticLoss(state.model, start.args)
    batches = iterate_training_batches(dataset, start.args, recipe, hardware)
    recorders, compute_step = [], state.compute_step

    def compute_recorded_step(step_batches):
        with OperatorRecorder() as recorder:
            recorders.append(recorder)
            return compute_step(step_batches)

    state.run_step([next(batches)])
    state.compute_step = compute_recorded_step
    for _ in range(2):
        state.run_step([next(batches)])
        state.loss.on_epoch_end()
    return recorders


@pytest.mark.parametrize(
    ("name", "task", "is_sparse"),
    [
        *(("yolov8n", "detect", True), ("yolov8n", "detect", False), ("yolo26n-obb", "obb", False)),
        *(
            ("yolo26n-seg", "segment", False),
            ("yolo26n-pose", "pose", False),
            ("yolov8n-cls", "classify", False),
        ),
    ],
)
def test_steps_are_identical_and_never_synchronize(get_dataset_path, cpu, name, task, is_sparse):
    first, second = record_steps(name, get_dataset_path(task), cpu, is_sparse=is_sparse)
    assert not first.synchronizing_operators
    assert first.calls == second.calls


def test_recorder_detects_the_stock_loss(get_dataset_path, cpu):
    first, second = record_steps("yolov8n", get_dataset_path("detect"), cpu, is_sparse=True, is_static=False)
    assert {"aten.nonzero.default", "aten._local_scalar_dense.default"} <= first.synchronizing_operators
    assert first.calls != second.calls


def test_batched_weight_conversion_matches_autocast(build_stock_model):
    model, images, gradients = (
        build_stock_model("yolov8n").model.train().requires_grad_(),
        torch.rand(2, 3, 64, 64),
        [],
    )
    for forward in (model, create_fast_forward(model, torch.bfloat16, uses_triton=False)):
        with torch.autocast("cpu", torch.bfloat16):
            total = forward(images)["scores"].float().sum()
        gradients.append(torch.autograd.grad(total, list(model.parameters()), materialize_grads=True))
    assert_close(*gradients)


KERNEL_SCRIPT = """
import copy, torch
from torch.nn.functional import silu
from torch.testing import assert_close
from slimcore.training import kernels

kernels._MAX_PROGRAMS = 2
for channel_count in (5, 40):
    norm = torch.nn.BatchNorm2d(channel_count, momentum=0.03)
    norm.weight.data.normal_(), norm.bias.data.normal_()
    x = (torch.randn(3, channel_count, 14, 15) + 30).to(memory_format=torch.channels_last).requires_grad_()
    wider_gradient = torch.randn(3, channel_count + 16, 14, 15).to(memory_format=torch.channels_last)
    for gradient in (wider_gradient[:, 8:-8], torch.randn(x.shape)):
        results = []
        for forward in (kernels.apply_batch_norm_silu, lambda x, norm: silu(norm(x))):
            layer = copy.deepcopy(norm)
            y = forward(x, layer)
            gradients = torch.autograd.grad(y, [x, *layer.parameters()], gradient)
            results.append((y, gradients, layer.running_mean, layer.running_var))
        assert_close(*results, rtol=1e-3, atol=2e-3)
    assert_close(kernels.apply_bias_silu(x.detach() - 30, norm.bias), silu(x - 30 + norm.bias[:, None, None]))
"""


def test_triton_kernels_match_torch_in_the_interpreter():
    pytest.importorskip("triton")
    subprocess.run(
        [sys.executable, "-c", KERNEL_SCRIPT], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True
    )
