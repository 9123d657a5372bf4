"""The L1 penalty of Network Slimming (Liu et al., 2017) on BatchNorm scales and shifts."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from slimcore.plugins import SCHEDULES

SMALL_GAMMA_THRESHOLD = 0.01


class SparsityPenalty:
    """Adds the subgradient of the L1 penalty to the gradients of the prunable channels' γ and β."""

    def __init__(
        self,
        model: nn.Module,
        channels: Mapping[str, NDArray[np.bool_]],
        *,
        sparsity: float,
        schedule: str,
        beta_factor: float,
    ) -> None:
        """Create the penalty.

        Args:
            model: The model to penalize. It must already be on its device.
            channels: By BatchNorm name, a mask of the prunable channels.
            sparsity: The initial coefficient on γ.
            schedule: The name of the schedule that scales that coefficient.
            beta_factor: The constant coefficient on β, as a multiple of `sparsity`.
        """
        self._gammas = [model.get_parameter(f"{name}.weight") for name in channels]
        self._betas = [model.get_parameter(f"{name}.bias") for name in channels]
        self._masks = [torch.from_numpy(mask).to(self._gammas[0]) for mask in channels.values()]
        self._sparsity, self._schedule = sparsity, SCHEDULES[schedule]
        self._gamma_strength = self._gammas[0].new_full((), sparsity)
        self._beta_strength = self._gammas[0].new_full((), sparsity * beta_factor)

    def set_progress(self, progress: float) -> None:
        """Set the coefficient on γ for `progress`, the completed fraction of the run."""
        self._gamma_strength.fill_(self._sparsity * self._schedule(progress))

    @torch.no_grad()
    def add_to_gradients(self) -> None:
        """Add the penalty. Call it once per optimizer step, after the gradients are unscaled and clipped."""
        for parameters, strength in (
            (self._gammas, self._gamma_strength),
            (self._betas, self._beta_strength),
        ):
            for parameter in parameters:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
            gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
            signs = torch._foreach_sign(list(parameters))
            torch._foreach_mul_(signs, strength)
            torch._foreach_addcmul_(gradients, signs, self._masks)

    @torch.no_grad()
    def compute_small_gamma_fraction(self) -> float:
        """Return the fraction of the penalized channels with |γ| below `SMALL_GAMMA_THRESHOLD`."""
        gammas = torch.cat(list(self._gammas))[torch.cat(self._masks) > 0]
        return float((gammas.abs() < SMALL_GAMMA_THRESHOLD).float().mean())
