"""Distillation (Hinton et al., 2015): a loss between the pruned model's and the base model's outputs."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from slimcore.errors import SlimError
from slimcore.ridge import fit_ridge_regression
from slimcore.yolo import topology
from slimcore.yolo.checkpoint import Network, get_input_channels
from slimcore.yolo.export import fuse_model
from slimcore.yolo.fused_blocks import BiasKernel, fuse_biases
from slimcore.yolo.memory_format import select_memory_format
from slimcore.yolo.transforms import convert_normalization

TeacherOutputs = dict[str, Tensor]

_GAINS = {"scores": 4.0, "boxes": 12.0, "angle": 12.0, "features": 8.0}
_MIN_TEACHER_CONFIDENCE = 0.01
"""The teacher's boxes are ignored at anchors with a lower confidence."""


class Teacher:
    """A fused, inference-only copy of `base` that computes the distillation targets.

    It is reduced to the detection levels of `student`, so that both have the same anchors.

    Raises:
        SlimError: The heads of `base` and `student` are incompatible.
    """

    def __init__(self, base: Network, student: Network, device: torch.device, dtype: torch.dtype) -> None:
        model, strides = copy.deepcopy(base), topology.get_level_strides(base)
        student_strides = topology.get_level_strides(student)
        if _describe_head(base) != _describe_head(student) or not set(student_strides) <= set(strides):
            raise SlimError(
                "The teacher's head does not match the model's. "
                "Use the checkpoint that was pruned as the teacher."
            )
        if strides != student_strides:
            topology.select_levels(model, [strides.index(stride) for stride in student_strides])
        self._memory_format = select_memory_format(model)
        self._model = fuse_model(model).to(device, dtype, memory_format=self._memory_format)
        # Only the raw outputs are distilled, so the head's decoding is skipped.
        self._model.model[-1]._inference = lambda _: None
        self._dtype = dtype
        # A classifier may normalize images differently. The conversion is affine, so two images determine it.
        zeros = torch.zeros(1, get_input_channels(base), 1, 1)
        shift = convert_normalization(zeros, student, base)
        scale = convert_normalization(zeros + 1, student, base) - shift
        self._normalization = None if shift is zeros else (scale.to(device), shift.to(device))

    @torch.no_grad()
    def __call__(self, images: Tensor) -> TeacherOutputs:
        if self._normalization:
            scale, shift = self._normalization
            images = images * scale + shift
        images = images.to(self._dtype).contiguous(memory_format=self._memory_format)
        return _select_outputs(self._model(images)[1])

    def fuse_biases(self, kernel: BiasKernel) -> None:
        """Use `kernel`, which returns channels-last tensors, for each bias and the SiLU after it."""
        if self._memory_format == torch.channels_last:
            fuse_biases(self._model, kernel)


def compute_distillation_loss(outputs: Any, teacher: TeacherOutputs) -> Tensor:
    """Return the distillation loss per detected object. No tensor shape depends on the data."""
    student = _select_outputs(outputs)
    if "classes" in teacher:
        return _compute_divergence(student["classes"], teacher["classes"], dim=1).mean()
    student_logits, teacher_logits = student["scores"].float(), teacher["scores"].float()
    scores = teacher_logits.sigmoid()
    entropy = functional.binary_cross_entropy_with_logits(teacher_logits, scores, reduction="sum")
    cross_entropy = functional.binary_cross_entropy_with_logits(student_logits, scores, reduction="sum")

    student_sides, teacher_sides = (
        model_outputs["boxes"].unflatten(1, (4, -1)) for model_outputs in (student, teacher)
    )
    if teacher_sides.shape[2] > 1:
        side_errors = _compute_divergence(student_sides, teacher_sides, dim=2)
    else:
        side_errors = (student_sides.float() - teacher_sides).abs().squeeze(2)
    errors = _GAINS["boxes"] * side_errors.mean(1)
    if "angle" in teacher:
        errors = errors + _GAINS["angle"] * (student["angle"].float() - teacher["angle"]).sin().abs().mean(1)
    weights = scores.amax(1)
    box_loss = torch.where(weights > _MIN_TEACHER_CONFIDENCE, errors * weights, 0).sum()
    loss = (_GAINS["scores"] * (cross_entropy - entropy) + box_loss) / weights.sum().clamp(min=1)

    levels = [name for name in teacher if name.startswith("level")]
    level_weights = weights.split([teacher[name].shape[2:].numel() for name in levels], 1)
    feature_losses = [
        _compute_unexplained_variance(student[name], teacher[name], anchor_weights)
        for name, anchor_weights in zip(levels, level_weights, strict=True)
    ]
    return loss + _GAINS["features"] * torch.stack(feature_losses).mean()


def _compute_unexplained_variance(student: Tensor, teacher: Tensor, scores: Tensor) -> Tensor:
    """Return the fraction of the teacher features' variance that a linear map of the student's cannot
    explain.

    The map is solved per batch, so the channel counts can differ and no extra parameters are trained.
    """
    root_weights = (scores[..., None] + _MIN_TEACHER_CONFIDENCE).sqrt()
    x, y = (features.flatten(2).mT * root_weights for features in (student, teacher))
    x = torch.cat([x, root_weights], 2)
    with torch.no_grad():
        # One product per image has better GPU utilization than a single product over all pixels.
        xx, xy = (x.mT @ x).sum(0), (x.mT @ y).sum(0)
        projection = fit_ridge_regression(xx, xy)
        # The last input is the intercept, so the last rows hold the total weight and the weighted sums.
        variance = torch.addcmul(y, root_weights, xy[-1] / xx[-1, -1], value=-1).square_().sum()
    return functional.mse_loss(x @ projection, y, reduction="sum") / (variance + 1e-6)


def _describe_head(model: Network) -> tuple[Any, ...]:
    head = model.model[-1]
    return type(head), len(model.names), getattr(head, "reg_max", None), get_input_channels(model)


def _select_outputs(outputs: Any) -> TeacherOutputs:
    if isinstance(outputs, Tensor):
        return {"classes": outputs}
    head_outputs = outputs.get("one2many", outputs)
    levels = {f"level {index}": features for index, features in enumerate(head_outputs["feats"])}
    return {name: head_outputs[name] for name in _GAINS if name in head_outputs} | levels


def _compute_divergence(student: Tensor, teacher: Tensor, dim: int) -> Tensor:
    student, teacher = (logits.log_softmax(dim, dtype=torch.float32) for logits in (student, teacher))
    return (teacher.exp() * (teacher - student)).sum(dim)
