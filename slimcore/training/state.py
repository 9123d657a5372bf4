"""The optimizer step, which is independent of the source of its batches."""

import logging
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from slimcore.hardware import Hardware
from slimcore.training.cuda_graph import (
    CaptureError,
    GraphedStep,
    LossTerms,
    fork_stream,
    get_stream,
    join_stream,
)
from slimcore.training.fast_forward import create_fast_forward
from slimcore.training.kernel_support import supports_triton
from slimcore.training.recipe import Recipe
from slimcore.training.sparsity import SparsityPenalty
from slimcore.yolo.checkpoint import Checkpoint, Network
from slimcore.yolo.distillation import Teacher, compute_distillation_loss
from slimcore.yolo.images import Batch
from slimcore.yolo.loss import TaskLoss
from slimcore.yolo.memory_format import select_memory_format
from slimcore.yolo.static_loss.loss import StaticLoss, UnsupportedLossError
from slimcore.yolo.weights import ExponentialMovingAverage, unfreeze_parameters

MAX_GRADIENT_NORM = 10.0

logger = logging.getLogger(__name__)


class TrainingState:
    """A network in training, with all the state that its next step depends on.

    Every value that changes between steps is a device tensor, so that a CUDA graph can replay `compute_step`.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        recipe: Recipe,
        hardware: Hardware,
        create_penalty: Callable[[Network], SparsityPenalty] | None = None,
        teacher: Network | None = None,
    ) -> None:
        self._recipe, self._device = recipe, hardware.device
        self._dtype = hardware.select_dtype(recipe.train.precision)
        self._memory_format = select_memory_format(checkpoint.model)
        self._teacher = Teacher(teacher, checkpoint.model, self._device, self._dtype) if teacher else None
        self.model = checkpoint.model.to(self._device, memory_format=self._memory_format).train()
        unfreeze_parameters(self.model)
        self.penalty = create_penalty(self.model) if create_penalty else None
        # Sparse training uses no moving average, which would lag behind the weights that are pruned.
        self._average = None if self.penalty else ExponentialMovingAverage(self.model)
        self._lr = torch.zeros((), device=self._device)
        weight_decay = checkpoint.args["weight_decay"]
        self.optimizers = recipe.build_optimizers(self.model, self._lr, weight_decay, self._dtype)
        self._parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.scaler = torch.amp.GradScaler(self._device.type, enabled=self._dtype == torch.float16)
        self.step_count = 0
        loss_args = checkpoint.args | {"epochs": recipe.epochs}
        self.loss = TaskLoss(self.model, loss_args)
        self._forward: Callable[[Tensor], Any] = self.model
        self._graphed_step: GraphedStep | None = None
        self._teacher_stream: torch.cuda.Stream | None = None
        if recipe.train.cuda_graph and self._device.type == "cuda":
            self._enable_cuda_graph(loss_args)

    @property
    def output_model(self) -> Network:
        """The network to evaluate and save: the moving average, if there is one."""
        return self._average.network if self._average else self.model

    def run_step(self, batches: Iterable[Batch]) -> LossTerms:
        """Run one optimizer step on the summed gradients of `batches`. Return the last one's loss terms."""
        self._lr.fill_(self._recipe.get_learning_rate(self.step_count))
        if self.penalty:
            self.penalty.set_progress(self.step_count / self._recipe.steps)
        self.step_count += 1
        if self._average:
            self._average.set_step(self.step_count)
        batches = [self._convert_images(batch) for batch in batches]
        if isinstance(self.loss, StaticLoss):
            batches = self.loss.pad_batches(batches)
        if self._graphed_step:
            try:
                return self._graphed_step(batches)
            except CaptureError as error:
                self._disable_cuda_graph(error)
        return self.compute_step(batches)

    def compute_step(self, batches: list[Batch]) -> LossTerms:
        """Run the tensor operations of a step. This is the function that a CUDA graph captures."""
        for batch in batches:
            terms = self._accumulate_gradients(batch)
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        # Clipping must not propagate an overflow to an optimizer whose gradients the scaler found finite.
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True).nan_to_num(0.0, 0.0)
        torch.nn.utils.clip_grads_with_norm_(self._parameters, MAX_GRADIENT_NORM, norm, foreach=True)
        if self.penalty:
            self.penalty.add_to_gradients()
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        if self._average:
            self._average.update()
        return terms

    def get_state(self) -> dict[str, Any]:
        """Return the state that `restore_state` accepts."""
        state = {name: component.state_dict() for name, component in self._get_stateful_components().items()}
        return state | {"steps": self.step_count}

    def restore_state(self, state: dict[str, Any]) -> None:
        """Load the result of `get_state`. It must be called before the first step."""
        # Hyperparameters come from the recipe and the device, which may not be the one that saved the state.
        for optimizer in self.optimizers:
            state[type(optimizer).__name__]["param_groups"] = optimizer.state_dict()["param_groups"]
        for name, component in self._get_stateful_components().items():
            # A disabled scaler has no state.
            if state[name]:
                component.load_state_dict(state[name])
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = self._lr
        self.step_count = state["steps"]
        for _ in range(self.step_count // self._recipe.steps_per_epoch):
            self.loss.on_epoch_end()

    def close(self) -> None:
        """Free the graphs' memory. They are in a reference cycle with this object."""
        self._graphed_step = None

    def _accumulate_gradients(self, batch: Batch) -> LossTerms:
        images, stream = batch["img"], self._teacher_stream
        try:
            if self._teacher:
                with fork_stream(stream):
                    teacher_outputs = batch.get("teacher_outputs") or self._teacher(images)
                if not self._graphed_step:
                    # Data echoing repeats the batch.
                    batch["teacher_outputs"] = teacher_outputs
            with torch.autocast(self._device.type, self._dtype, enabled=self._dtype != torch.float32):
                outputs = self._forward(images)
            if self._teacher:
                with fork_stream(stream):
                    distillation_loss = compute_distillation_loss(outputs, teacher_outputs)
            loss, terms = self.loss(outputs, batch)
        finally:
            join_stream(stream)
        if self._teacher:
            loss = loss + self._recipe.distill * self.loss.get_batch_scale(batch) * distillation_loss
            terms = terms | {"distill_loss": distillation_loss.detach()}
        self.scaler.scale(loss).backward()
        return terms

    def _convert_images(self, batch: Batch) -> Batch:
        batch["img"] = batch["img"].contiguous(memory_format=self._memory_format)
        return batch

    def _enable_cuda_graph(self, loss_args: dict[str, Any]) -> None:
        try:
            self.loss = StaticLoss(self.model, loss_args)
        except UnsupportedLossError as error:
            self._disable_cuda_graph(error)
            return
        self._graphed_step = GraphedStep(self.compute_step)
        uses_triton = self._memory_format == torch.channels_last and supports_triton(self._device)
        self._forward = create_fast_forward(self.model, self._dtype, uses_triton=uses_triton)
        if self._teacher:
            self._teacher_stream = get_stream("teacher", torch.cuda.current_device())
            if uses_triton:
                from slimcore.training.kernels import apply_bias_silu

                self._teacher.fuse_biases(apply_bias_silu)

    def _disable_cuda_graph(self, error: Exception) -> None:
        logger.warning("Training runs eagerly, which is slower. It cannot use a CUDA graph: %s.", error)
        self._graphed_step, self._teacher_stream, self._forward = None, None, self.model
        # An interrupted capture leaves gradients that were never computed.
        self.model.zero_grad()

    def _get_stateful_components(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "result": self.output_model,
            "scaler": self.scaler,
        } | {type(optimizer).__name__: optimizer for optimizer in self.optimizers}
