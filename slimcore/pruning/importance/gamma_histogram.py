"""The distribution of a model's BatchNorm scales."""

import math

import numpy as np
import torch
from torch import nn

from slimcore.results import Histogram

BIN_COUNT = 40


def compute_gamma_histogram(model: nn.Module) -> Histogram:
    """Return the histogram of |γ|. The bin width is a power of two, so two models' bins align."""
    scales = [norm.weight.detach() for norm in model.modules() if isinstance(norm, nn.BatchNorm2d)]
    gammas = torch.cat(scales).abs().cpu().numpy()
    bin_width = 2.0 ** math.ceil(math.log2(max(float(np.quantile(gammas, 0.995)), 1e-3) / BIN_COUNT))
    counts = np.bincount(np.minimum(gammas / bin_width, BIN_COUNT - 1).astype(int))
    return Histogram(width=bin_width, counts=tuple(counts.tolist()))
