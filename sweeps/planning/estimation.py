"""Estimates the time, disk space and GPU memory of a sweep from its model, dataset and hardware."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import nn

from slimcore.config.stage_settings import TrainSettings
from slimcore.data.dataset import Dataset
from slimcore.hardware import Hardware
from slimcore.image_size import count_pixels
from slimcore.results import Result
from slimcore.training.augmentation.image_pool import POOL_MEMORY_FRACTION
from slimcore.training.batch_source import uses_device_augmentation
from slimcore.yolo import blocks, topology
from slimcore.yolo.checkpoint import Checkpoint
from sweeps.planning.resources import TrialResources, count_slots_per_gpu

# For one image on one AMD EPYC core: with AVX-512 for bfloat16, and with AVX2 for float32.
# docs/benchmarks.md compares the estimate with real sweeps.
_CPU_SECONDS_PER_GFLOP = {torch.bfloat16: 0.02, torch.float32: 0.08}
_LOADER_SECONDS = 0.0005
_LOADER_SECONDS_PER_PIXEL = 26e-9
# On an H100. Kernel launches bound an eager step of a small network, and memory traffic a graphed one.
_GPU_SECONDS_PER_EAGER_STEP = 0.047
_GPU_SECONDS_PER_GRAPHED_STEP = 0.005
_GPU_SECONDS_PER_PIXEL = 1e-9
_GPU_SECONDS_PER_GFLOP = 3e-5

_PRUNED_STEP_COST_RATIO = 0.4
"""The cost of a typical pruned model's step with a teacher, relative to the base model's step."""
_CPU_TRIAL_OVERHEAD_S = 12
_GPU_TRIAL_OVERHEAD_S = 40
"""Pruning, export, kernel compilation and validation, during which the GPU is mostly idle."""
_PRUNED_WEIGHT_FRACTION = 0.3
"""The fraction of the base model's parameters in a typical pruned model."""
_MAX_SPARSE_MODELS = 12
_FIXED_STORAGE_BYTES = 12 << 20


class CostEstimate(Result):
    seconds: float
    trial_seconds: float
    disk_bytes: int


@dataclass(frozen=True, kw_only=True)
class Workload:
    model: Checkpoint
    gflops: float
    dataset: Dataset
    train: TrainSettings
    sparse_trial_fraction: float
    """The expected fraction of trials that run their own sparse stage."""

    def estimate_cost(
        self, epochs: Mapping[str, int], allocation: TrialResources, trials: float
    ) -> CostEstimate:
        base_epoch_seconds, pruned_epoch_seconds = (
            self._estimate_epoch_seconds(cost_ratio, allocation)
            for cost_ratio in (1, _PRUNED_STEP_COST_RATIO)
        )
        training_seconds = (
            self.sparse_trial_fraction * epochs["sparse"] * base_epoch_seconds
            + epochs["finetune"] * pruned_epoch_seconds
        )
        trial = _estimate_trial_seconds(training_seconds, allocation)
        # Each trial keeps its weights, its export and MLflow's copy. A running one adds optimizer state.
        copies = 3 + min(_MAX_SPARSE_MODELS, self.sparse_trial_fraction * trials)
        copies += _PRUNED_WEIGHT_FRACTION * (3 * trials + 5 * min(trials, allocation.slots))
        return CostEstimate(
            seconds=epochs.get("base", 0) * base_epoch_seconds + max(1, trials / allocation.slots) * trial,
            trial_seconds=trial,
            disk_bytes=round(_FIXED_STORAGE_BYTES + 4 * self.model.params * copies),
        )

    def estimate_gpu_memory_bytes(self, batch_size: int) -> int:
        """Estimate the memory for training the unpruned model in half precision, with a 50% margin."""
        outputs: list[int] = []
        model, probe = self.model.model, blocks.create_probe_image(self.model.model)
        hooks = [
            module.register_forward_hook(lambda _, __, output: outputs.append(output[0].numel()))
            for module in model.modules()
            if isinstance(module, nn.BatchNorm2d)
        ]
        with torch.no_grad():
            model(probe)
        for hook in hooks:
            hook.remove()
        pixel_count = count_pixels(self.model.imgsz)
        # The outputs of a convolution, its BatchNorm and its activation are all saved for the backward pass.
        activations = 3 * 2 * sum(outputs) * pixel_count / probe.shape[-1] ** 2
        # The loss compares each object of a mosaic with each anchor, in about a dozen float32 tables.
        objects = 4 * max(len(sample.classes) for sample in self.dataset.splits["train"])
        assignment = 12 * 4 * objects * sum(pixel_count / s**2 for s in topology.get_level_strides(model))
        context = 1 << 30
        step_bytes = 1.5 * (batch_size * (activations + assignment) + 6 * 4 * self.model.params)
        return round(context + step_bytes / (1 - POOL_MEMORY_FRACTION))

    def _estimate_epoch_seconds(self, cost_ratio: float, allocation: TrialResources) -> float:
        hardware = Hardware(device=torch.device("cuda" if allocation.gpus else "cpu"), cores=allocation.cpus)
        pixel_count = count_pixels(self.model.imgsz)
        loader_seconds = _LOADER_SECONDS + _LOADER_SECONDS_PER_PIXEL * pixel_count
        if allocation.gpus:
            if uses_device_augmentation(self.dataset, self.model.args, self.train, has_gpu=True):
                loader_seconds = _LOADER_SECONDS
            seconds = max(
                _GPU_SECONDS_PER_GRAPHED_STEP / self.train.batch
                + _GPU_SECONDS_PER_PIXEL * pixel_count
                + _GPU_SECONDS_PER_GFLOP * cost_ratio * self.gflops,
                0 if self.train.cuda_graph else _GPU_SECONDS_PER_EAGER_STEP / self.train.batch,
                loader_seconds / max(1, hardware.loader_worker_count),
            )
        else:
            compute_seconds = _CPU_SECONDS_PER_GFLOP[hardware.select_dtype()] * self.gflops
            # Two threads train about 1.6 times as fast as one.
            seconds = cost_ratio * (compute_seconds + loader_seconds) / allocation.cpus**0.7
        return seconds * len(self.dataset.splits["train"])


def _estimate_trial_seconds(training_seconds: float, allocation: TrialResources) -> float:
    """Return the wall time of a trial that would train for `training_seconds` on a device of its own."""
    if not allocation.gpus:
        return _CPU_TRIAL_OVERHEAD_S + training_seconds
    # Each other trial on the GPU slows this one only while it trains too.
    slot_count = count_slots_per_gpu(allocation.gpus)
    busy_fraction = training_seconds / (_GPU_TRIAL_OVERHEAD_S + training_seconds)
    return max(
        _GPU_TRIAL_OVERHEAD_S + training_seconds * (1 + busy_fraction * (slot_count - 1)),
        training_seconds * slot_count,
    )
