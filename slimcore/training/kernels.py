# mypy: disable-error-code="untyped-decorator, no-untyped-def"
"""Fused Triton kernels for the epilogue of a convolution: BatchNorm or a bias, followed by SiLU.

In a narrow network, torch's separate kernels for these take longer than the convolutions. The kernels
take any shape at run time, so a newly pruned network needs no recompilation. A channels-last
tensor is treated as a matrix with one row for each pixel.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

_TILE_ELEMENTS = 4096
_MAX_PROGRAMS = 512
_WARP_COUNT = 8
_SHAPE_ARGUMENTS = ["row_count", "vector_count"]


@triton.jit
def _load_moments(x, sums, columns, is_column, row_count, channel_count):
    # The sums are of differences from the first row, which avoids cancellation in the variance.
    first_row = tl.load(x + columns, is_column, 0).to(tl.float32)
    mean = tl.load(sums + columns, is_column, 0) / row_count
    mean_square = tl.load(sums + channel_count + columns, is_column, 0) / row_count
    return first_row + mean, tl.maximum(mean_square - mean * mean, 0)


@triton.jit(do_not_specialize=_SHAPE_ARGUMENTS)
def _accumulate_moments(
    x, sums, row_count, vector_count, vector: tl.constexpr, height: tl.constexpr, width: tl.constexpr
):
    channel_count = vector_count * vector
    columns = tl.program_id(1) * width + tl.arange(0, width)
    is_column = columns < channel_count
    first_row = tl.load(x + columns, is_column, 0).to(tl.float32)
    total, total_square = tl.zeros((height, width), tl.float32), tl.zeros((height, width), tl.float32)
    for start in range(tl.program_id(0) * height, row_count, tl.num_programs(0) * height):
        rows = (start + tl.arange(0, height)).to(tl.int64)[:, None]
        mask = (rows < row_count) & is_column[None, :]
        values = tl.load(x + rows * channel_count + columns[None, :], mask, 0).to(tl.float32)
        values = tl.where(mask, values - first_row[None, :], 0)
        total += values
        total_square += values * values
    tl.atomic_add(sums + columns, tl.sum(total, 0), is_column, sem="relaxed")
    tl.atomic_add(sums + channel_count + columns, tl.sum(total_square, 0), is_column, sem="relaxed")


@triton.jit(do_not_specialize=_SHAPE_ARGUMENTS)
def _normalize_and_activate(
    x,
    y,
    sums,
    weight,
    bias,
    running_mean,
    running_variance,
    momentum,
    epsilon,
    row_count,
    vector_count,
    vector: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
):
    channel_count = vector_count * vector
    columns = tl.program_id(1) * width + tl.arange(0, width)
    is_column = columns < channel_count
    mean, variance = _load_moments(x, sums, columns, is_column, row_count, channel_count)
    scale = tl.load(weight + columns, is_column, 0) * tl.rsqrt(variance + epsilon)
    shift = tl.load(bias + columns, is_column, 0) - mean * scale
    if tl.program_id(0) == 0:
        previous_mean = tl.load(running_mean + columns, is_column, 0)
        tl.store(running_mean + columns, previous_mean + momentum * (mean - previous_mean), is_column)
        previous = tl.load(running_variance + columns, is_column, 0)
        unbiased = variance * row_count / (row_count - 1)
        tl.store(running_variance + columns, previous + momentum * (unbiased - previous), is_column)
    for start in range(tl.program_id(0) * height, row_count, tl.num_programs(0) * height):
        rows = (start + tl.arange(0, height)).to(tl.int64)[:, None]
        mask, offsets = (rows < row_count) & is_column[None, :], rows * channel_count + columns[None, :]
        values = tl.load(x + offsets, mask, 0).to(tl.float32) * scale[None, :] + shift[None, :]
        tl.store(y + offsets, values * tl.sigmoid(values), mask)


@triton.jit(do_not_specialize=[*_SHAPE_ARGUMENTS, "gradient_vector_count"])
def _backpropagate(
    x,
    output_gradient,
    input_gradient,
    sums,
    weight,
    bias,
    epsilon,
    gradient_vector_count,
    row_count,
    vector_count,
    is_reduction: tl.constexpr,
    vector: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
):
    # The first pass sums the gradients of the bias and the weight. The second needs both sums.
    channel_count = vector_count * vector
    columns = tl.program_id(1) * width + tl.arange(0, width)
    is_column = columns < channel_count
    mean, variance = _load_moments(x, sums, columns, is_column, row_count, channel_count)
    inverse_deviation = tl.rsqrt(variance + epsilon)[None, :]
    gamma = tl.load(weight + columns, is_column, 0)[None, :]
    beta = tl.load(bias + columns, is_column, 0)[None, :]
    beta_sums, gamma_sums = sums + 2 * channel_count + columns, sums + 3 * channel_count + columns
    if is_reduction:
        beta_gradient = tl.zeros((height, width), tl.float32)
        gamma_gradient = tl.zeros((height, width), tl.float32)
    else:
        beta_gradient = tl.load(beta_sums, is_column, 0)[None, :] / row_count
        gamma_gradient = tl.load(gamma_sums, is_column, 0)[None, :] / row_count
    for start in range(tl.program_id(0) * height, row_count, tl.num_programs(0) * height):
        rows = (start + tl.arange(0, height)).to(tl.int64)[:, None]
        mask, offsets = (rows < row_count) & is_column[None, :], rows * channel_count + columns[None, :]
        normalized = (tl.load(x + offsets, mask, 0).to(tl.float32) - mean[None, :]) * inverse_deviation
        values = normalized * gamma + beta
        gate = tl.sigmoid(values)
        gradient_offsets = rows * (gradient_vector_count * vector) + columns[None, :]
        gradient = tl.load(output_gradient + gradient_offsets, mask, 0).to(tl.float32)
        gradient *= gate * (1 + values * (1 - gate))
        if is_reduction:
            beta_gradient += gradient
            gamma_gradient += gradient * normalized
        else:
            gradient -= beta_gradient + normalized * gamma_gradient
            tl.store(input_gradient + offsets, gradient * gamma * inverse_deviation, mask)
    if is_reduction:
        tl.atomic_add(beta_sums, tl.sum(beta_gradient, 0), is_column, sem="relaxed")
        tl.atomic_add(gamma_sums, tl.sum(gamma_gradient, 0), is_column, sem="relaxed")


@triton.jit(do_not_specialize=_SHAPE_ARGUMENTS)
def _add_bias_and_activate(
    x, bias, row_count, vector_count, vector: tl.constexpr, height: tl.constexpr, width: tl.constexpr
):
    channel_count = vector_count * vector
    columns = tl.program_id(1) * width + tl.arange(0, width)
    is_column = columns < channel_count
    shift = tl.load(bias + columns, is_column, 0).to(tl.float32)
    for start in range(tl.program_id(0) * height, row_count, tl.num_programs(0) * height):
        rows = (start + tl.arange(0, height)).to(tl.int64)[:, None]
        mask, offsets = (rows < row_count) & is_column[None, :], rows * channel_count + columns[None, :]
        values = tl.load(x + offsets, mask, 0).to(tl.float32) + shift[None, :]
        tl.store(x + offsets, values * tl.sigmoid(values), mask)


def _get_vector_size(x: Tensor) -> int:
    """Passing the channel count in units of this size lets Triton emit 16-byte loads."""
    return 8 if x.shape[1] % 8 == 0 else 1


def _launch_kernel(kernel: Any, x: Tensor, *arguments: Any, **constants: Any) -> None:
    channel_count, vector = x.shape[1], _get_vector_size(x)
    row_count = x.numel() // channel_count
    width = 16 if channel_count <= 16 else 32
    height, column_blocks = _TILE_ELEMENTS // width, triton.cdiv(channel_count, width)
    grid = (min(triton.cdiv(row_count, height), triton.cdiv(_MAX_PROGRAMS, column_blocks)), column_blocks)
    shape = (row_count, channel_count // vector)
    constants |= {"vector": vector, "height": height, "width": width}
    kernel[grid](x, *arguments, *shape, **constants, num_warps=_WARP_COUNT)


class _BatchNormSilu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: nn.BatchNorm2d) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        y, sums = torch.empty_like(x), x.new_zeros(4, x.shape[1], dtype=torch.float32)
        _launch_kernel(_accumulate_moments, x, sums)
        statistics = (norm.running_mean, norm.running_var, norm.momentum, norm.eps)
        _launch_kernel(_normalize_and_activate, x, y, sums, weight, bias, *statistics)
        ctx.save_for_backward(x, sums, weight, bias)
        ctx.epsilon = norm.eps
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, sums, weight, bias = ctx.saved_tensors
        # The gradient of a concatenation's input is a slice of channels, which is read in place.
        (_, _, height, width), row_stride, vector = x.shape, gradient.stride(3), _get_vector_size(x)
        slice_strides = (height * width * row_stride, 1, width * row_stride, row_stride)
        if gradient.stride() != slice_strides or row_stride % vector:
            gradient, row_stride = gradient.contiguous(memory_format=torch.channels_last), x.shape[1]
        input_gradient = torch.empty_like(x)
        arguments = (gradient, input_gradient, sums, weight, bias, ctx.epsilon, row_stride // vector)
        _launch_kernel(_backpropagate, x, *arguments, is_reduction=True)
        _launch_kernel(_backpropagate, x, *arguments, is_reduction=False)
        return input_gradient, sums[3], sums[2], None


def apply_batch_norm_silu(x: Tensor, norm: nn.BatchNorm2d) -> Tensor:
    """Return `silu(norm(x))` in training mode, and update the running statistics of `norm`."""
    return _BatchNormSilu.apply(x, norm.weight, norm.bias, norm)


def apply_bias_silu(x: Tensor, bias: Tensor) -> Tensor:
    """Return `silu(x + bias)` without a gradient. It may overwrite `x`."""
    x = x.contiguous(memory_format=torch.channels_last)
    _launch_kernel(_add_bias_and_activate, x, bias)
    return x
