"""Channel scores, and the margin functions of the threshold criteria."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from slimcore.errors import SlimError
from slimcore.pruning.graph.dependency_graph import DependencyGraph, NormLayer

ScoreArray = NDArray[np.float64]
ScoreFunction = Callable[[nn.Module | None, nn.Module], Tensor]
"""Scores each channel of a BatchNorm, given the convolution before it, if any, and the BatchNorm."""
_TIE_BREAK_SCALE = 1e-9
_GOLDEN_RATIO = (1 + 5**0.5) / 2


@dataclass(frozen=True, eq=False)
class ChannelImportance:
    """The scores of a set of channels."""

    gamma: ScoreArray
    """|γ|, or the score that a plugin's criterion computes in its place."""
    weights: ScoreArray
    """The L1 norm of the channel's filter."""

    def __getitem__(self, index: np.ndarray) -> "ChannelImportance":
        return ChannelImportance(self.gamma[index], self.weights[index])

    @classmethod
    def concatenate(cls, parts: list["ChannelImportance"]) -> "ChannelImportance":
        return cls(
            np.concatenate([part.gamma for part in parts]), np.concatenate([part.weights for part in parts])
        )


@dataclass(frozen=True, eq=False)
class ChannelRanking:
    """The scores of all channels in a model."""

    by_norm: dict[str, ChannelImportance]
    """The scores of each BatchNorm's channels, by its name."""
    by_id: ChannelImportance
    """By channel id. Coupled channels get the maximum of their scores."""


def get_absolute_gamma(convolution: nn.Module | None, batch_norm: nn.Module) -> Tensor:
    """Return the |γ| of each channel."""
    return batch_norm.get_parameter("weight").abs()


def rank_channels(
    model: nn.Module, graph: DependencyGraph, score_channels: ScoreFunction = get_absolute_gamma
) -> ChannelRanking:
    """Score every BatchNorm channel of `model`.

    Raises:
        SlimError: `score_channels` did not return one finite, non-negative score per channel.
    """
    # Multiples of the golden ratio modulo 1 are evenly distributed over any range of ids. As a tie-break,
    # they make the selection among equal scores deterministic and uniform across layers.
    tie_breaks = _TIE_BREAK_SCALE * (np.arange(1, graph.id_count + 1) * _GOLDEN_RATIO % 1)
    by_norm, by_id = {}, ChannelImportance(np.zeros(graph.id_count), np.zeros(graph.id_count))
    for norm in graph.norms:
        scores = _compute_scores(model, norm, score_channels)
        importance = ChannelImportance(
            scores + tie_breaks[norm.channels],
            _compute_filter_norms(model, norm.source_layer) + tie_breaks[norm.channels],
        )
        by_norm[norm.name] = importance
        np.maximum.at(by_id.gamma, norm.channels, importance.gamma)
        np.maximum.at(by_id.weights, norm.channels, importance.weights)
    return ChannelRanking(by_norm, by_id)


def _compute_scores(model: nn.Module, norm: NormLayer, score_channels: ScoreFunction) -> ScoreArray:
    convolution = model.get_submodule(norm.source_layer) if norm.source_layer else None
    scores = score_channels(convolution, model.get_submodule(norm.name)).detach().double().cpu().numpy()
    if scores.shape != norm.channels.shape:
        raise SlimError(
            f"The scores of {norm.name} have shape {scores.shape}. Expected {norm.channels.shape}."
        )
    if not np.all(np.isfinite(scores) & (scores >= 0)):
        raise SlimError(f"The scores of {norm.name} must be finite and non-negative.")
    return scores


def _compute_filter_norms(model: nn.Module, layer_name: str | None) -> ScoreArray:
    if layer_name is None:
        return np.zeros(1)
    weight = model.get_parameter(f"{layer_name}.weight").detach()
    is_transposed = isinstance(model.get_submodule(layer_name), nn.ConvTranspose2d)
    return weight.norm(1, dim=(0 if is_transposed else 1, 2, 3)).double().cpu().numpy()


MarginFunction = Callable[[ChannelImportance], ScoreArray]
"""Returns each channel's distance above the threshold. A negative margin selects it for removal."""


def create_gamma_margins(population: ChannelImportance, quantile: float) -> MarginFunction:
    """Select the fraction `quantile` of `population` with the smallest |γ| (Liu et al., 2017)."""
    threshold = np.quantile(population.gamma, quantile)
    return lambda channels: channels.gamma - threshold


def create_gamma_weight_margins(population: ChannelImportance, quantile: float) -> MarginFunction:
    """Of the fraction `quantile` with the smallest |γ|, select the same fraction by smallest filter norm."""
    gamma_threshold = np.quantile(population.gamma, quantile)
    weight_threshold = np.quantile(population.weights[population.gamma <= gamma_threshold], quantile)
    return lambda channels: (
        np.maximum(channels.gamma / gamma_threshold, channels.weights / weight_threshold) - 1
    )
