"""Ridge regression from Gram matrices."""

import torch
from torch import Tensor


def fit_ridge_regression(xx: Tensor, xy: Tensor) -> Tensor:
    """Return the W that minimizes |XW - Y|², given `xx` = XᵀX and `xy` = XᵀY.

    The regularization keeps the solution stable for dead or collinear channels.
    """
    damping = 1e-3 * xx.diagonal().mean() + 1e-12
    # Unlike `solve`, these neither synchronize with the GPU nor raise on NaN, which training reports.
    factor = torch.linalg.cholesky_ex(xx + damping * torch.eye(len(xx), device=xx.device)).L
    intermediate = torch.linalg.solve_triangular(factor, xy, upper=False)
    return torch.linalg.solve_triangular(factor.mT, intermediate, upper=True)
