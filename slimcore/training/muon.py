"""Muon (Jordan et al., 2024): momentum whose update to each convolution weight is orthogonalized.

`torch.optim.Muon` accepts only matrices and processes them one at a time. Ultralytics' implementation
computes in bfloat16 on any hardware.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_NEWTON_SCHULZ_ITERATIONS = 5
_PADDED_ROW_COUNTS = (64, 128, 256)
"""With `pad`, matrices are padded with zeros into these few batches. Padding does not change the result."""


def is_muon_parameter(parameter: Tensor) -> bool:
    """Return whether `parameter` is a convolution weight that Muon should update.

    Depthwise weights, which do not mix channels, are excluded. So are weights with fewer than 8 output
    channels, which predict classes or angles.
    """
    return parameter.ndim == 4 and min(parameter.shape[:2]) > 1 and len(parameter) >= 8


class Muon(torch.optim.Optimizer):
    """Muon on flat buffers, so that the kernel count is independent of the number of layers."""

    # A loss scaler then sets `found_inf` on the device, instead of reading it to skip the step.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        parameters: list[Any],
        lr: float | Tensor,
        momentum: float,
        dtype: torch.dtype,
        *,
        pad: bool = False,
    ) -> None:
        """`pad` batches matrices of different shapes, which takes fewer kernels but more arithmetic."""
        super().__init__(parameters, {"lr": lr, "momentum": momentum})
        self._parameters = parameters
        self._dtype = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
        # The last element stays zero, and is the source of all padding.
        self._velocity = parameters[0].new_zeros(sum(parameter.numel() for parameter in parameters) + 1)
        self._update = torch.zeros_like(self._velocity)
        self._update_views = self._split_buffer(self._update)
        self._bind_state()
        self._buckets, self._result_indices = _plan_buckets(parameters, pad)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        update = self._update
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters]
        torch._foreach_copy_(self._update_views, gradients)
        step_size = -group["lr"]
        if (found_inf := getattr(self, "found_inf", None)) is not None:
            torch.where(found_inf > 0, self._velocity, update, out=update)
            step_size = step_size * (found_inf == 0)
        self._velocity.lerp_(update, 1 - group["momentum"])
        nesterov = update.lerp_(self._velocity, group["momentum"]).to(self._dtype)
        results = [
            (_orthogonalize(nesterov.index_select(0, indices.flatten()).view_as(indices)) * scales).flatten()
            for indices, scales in self._buckets
        ]
        torch.mul(torch.cat(results).index_select(0, self._result_indices), step_size, out=update[:-1])
        torch._foreach_add_(self._parameters, self._update_views)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for parameter, view in zip(self._parameters, self._split_buffer(self._velocity), strict=True):
            view.copy_(self.state[parameter]["velocity"])
        self._bind_state()

    def _bind_state(self) -> None:
        for parameter, view in zip(self._parameters, self._split_buffer(self._velocity), strict=True):
            self.state[parameter] = {"velocity": view}

    def _split_buffer(self, buffer: Tensor) -> list[Tensor]:
        """Return a view for each parameter, with its shape and memory layout."""
        chunks = buffer[:-1].split([parameter.numel() for parameter in self._parameters])
        return [x.as_strided(p.shape, p.stride()) for x, p in zip(chunks, self._parameters, strict=True)]


def _plan_buckets(parameters: list[Tensor], pad: bool) -> tuple[list[tuple[Tensor, Tensor]], Tensor]:
    """Group the weights into batches of matrices that are at least as wide as they are tall.

    Returns:
        For each batch, its elements' indices in the flat buffer and each matrix's scale. Then, for each
        element of the flat buffer, its index in the concatenated batches.
    """
    device, sizes = parameters[0].device, [parameter.numel() for parameter in parameters]
    element_count = sum(sizes)
    groups: dict[Hashable, list[Tensor]] = defaultdict(list)
    chunks = torch.arange(element_count, dtype=torch.int32, device=device).split(sizes)
    for chunk, parameter in zip(chunks, parameters, strict=True):
        # In either memory format, each output channel is a contiguous range of elements.
        matrix = chunk.view(len(parameter), -1)
        if matrix.shape[0] > matrix.shape[1]:
            matrix = matrix.T
        groups[_get_padded_bucket_key(matrix) if pad else matrix.shape].append(matrix)
    buckets = []
    for matrices in groups.values():
        height, width = (max(matrix.shape[axis] for matrix in matrices) for axis in (0, 1))
        if pad:
            height, width = height + -height % 8, width + -width % 8
        padded = [
            functional.pad(x, (0, width - x.shape[1], 0, height - x.shape[0]), value=element_count)
            for x in matrices
        ]
        # This scale matches the RMS of AdamW's update, so both optimizers use the same learning rate.
        scales = torch.tensor([0.2 * matrix.shape[1] ** 0.5 for matrix in matrices], device=device)
        buckets.append((torch.stack(padded), scales.view(-1, 1, 1)))
    sources = torch.cat([indices.flatten() for indices, _ in buckets])
    return buckets, sources.argsort()[:element_count].int()


def _get_padded_bucket_key(matrix: Tensor) -> Hashable:
    return next((count for count in _PADDED_ROW_COUNTS if len(matrix) <= count), matrix.shape)


def _orthogonalize(matrices: Tensor) -> Tensor:
    """Newton-Schulz iteration, which maps every singular value to approximately 1."""
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x
