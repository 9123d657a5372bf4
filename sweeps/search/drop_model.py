"""A Bayesian model of a trial's mAP drop as a function of its pruning ratio, input shape and activation.

    drop = offset + shape_factor × unpruned_drop + curve(compression + coupling × log_downscale)

`curve` grows exponentially from 0, and reaches one drop unit at `knee`. ReLU adds `relu_shift` to its
argument, and `relu_offset` to the drop. The posterior is represented by particles: parameter sets that are
drawn from the prior, and resampled by their likelihood.
"""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, softmax

FloatArray = NDArray[np.float64]

NOISE = 0.2
"""The standard deviation of a trial's loss: 0.2 drop units for a drop near 0, and 20% of a large one."""
PRIOR_PARTICLE_COUNT = 8192
PARTICLE_COUNT = 512
MAX_EFFECTIVE_OBSERVATIONS = 12
"""More observations are down-weighted to this many, since they would outweigh the model's own error."""
MAX_EFFECTIVE_PRIOR_OBSERVATIONS = 6
"""The same, for the trials of an earlier sweep."""
_DEGREES_OF_FREEDOM = 4
_LIMIT_WIDTH = 0.1
"""The distance in log compression over which a class limit changes from met to violated."""


class ObservationType(enum.Enum):
    """How an observed drop relates to the drop of a full trial with the incumbent's other settings."""

    EXACT = enum.auto()
    OTHER_RECIPE = enum.auto()
    """A larger drop than predicted may be caused by the trial's other settings."""
    LOWER_BOUND = enum.auto()
    """The trial was stopped early, and would have lost at least this much."""


@dataclass(frozen=True, kw_only=True)
class SizePoint:
    """The inputs of the model."""

    compression: float
    """The pruning ratio, as log compression."""
    log_downscale: float
    """The log of the baseline's resolution over the trial's."""
    unpruned_drop: float
    """The unpruned model's drop at the trial's input shape, with no training."""
    has_relu: bool = False
    """Whether the trial has `activation: relu`."""


@dataclass(frozen=True, kw_only=True)
class DropObservation:
    """One finished trial."""

    point: SizePoint
    map_drop: float
    type: ObservationType = ObservationType.EXACT
    is_draft: bool = False
    is_prior: bool = False
    """Whether it comes from an earlier sweep, whose curve may be shifted by its other data or base model."""


class DropModel:
    """The posterior over drop curves. It predicts the loss: asinh of the drop in drop units.

    Args:
        observations: The finished trials.
        drop_unit: A typical target drop.
        generator: The source of the particles.
    """

    def __init__(
        self, observations: Sequence[DropObservation], drop_unit: float, generator: np.random.Generator
    ) -> None:
        self._drop_unit = drop_unit
        size = (PRIOR_PARTICLE_COUNT, 1)
        self._parameters = {
            "knee": np.abs(generator.normal(1.4, 0.8, size)) + 0.05,
            "steepness": generator.uniform(0.8, 4, size),
            "offset": generator.normal(-0.2, 0.5, size),
            # Fine-tuning at a shape recovers part of the unpruned model's drop.
            "shape_factor": generator.uniform(0.1, 1, size),
            "coupling": generator.uniform(0, 1.3, size),
            "draft_shift": generator.uniform(0, 0.5, size),
            "draft_offset": generator.uniform(0, 1.2, size),
            "prior_shift": 0.12 * generator.standard_t(2, size).clip(-20, 20),
            "prior_offset": generator.normal(0, 0.25, size),
        }
        # A separate stream, so that these do not change the suggestions of a sweep without ReLU.
        [relu_generator] = generator.spawn(1)
        # At an equal ratio of latency, a network with ReLU keeps more channels, so its shift can be negative.
        self._parameters["relu_shift"] = relu_generator.uniform(-0.1, 0.15, size)
        self._parameters["relu_offset"] = relu_generator.exponential(0.25, size)
        log_likelihood = np.zeros(PRIOR_PARTICLE_COUNT)
        for is_prior, max_count in (
            (False, MAX_EFFECTIVE_OBSERVATIONS),
            (True, MAX_EFFECTIVE_PRIOR_OBSERVATIONS),
        ):
            group = [observation for observation in observations if observation.is_prior == is_prior]
            for observation in group:
                log_likelihood += min(1, max_count / len(group)) * self._compute_log_likelihood(observation)
        indices = generator.choice(PRIOR_PARTICLE_COUNT, PARTICLE_COUNT, p=softmax(log_likelihood))
        self._parameters = {name: values[indices] for name, values in self._parameters.items()}

    def to_loss(self, map_drop: float) -> float:
        """Convert a drop to the scale of the predictions, on which its noise is about constant."""
        return math.asinh(map_drop / self._drop_unit)

    def predict_losses(self, points: Sequence[SizePoint]) -> FloatArray:
        """Return the noise-free loss of a full trial, with a row per particle and a column per point."""
        return self._compute_losses(points, shift=0, offset=0)

    def _compute_losses(
        self, points: Sequence[SizePoint], *, shift: FloatArray | float, offset: FloatArray | float
    ) -> FloatArray:
        parameters = self._parameters
        position = _compute_position(points, parameters["coupling"], parameters["relu_shift"]) + shift
        offset = offset + parameters["relu_offset"] * np.array([point.has_relu for point in points])
        steepness = parameters["steepness"]
        curve = np.expm1(steepness * position) / np.expm1(steepness * parameters["knee"])
        unpruned_drop = np.array([point.unpruned_drop for point in points]) / self._drop_unit
        return np.arcsinh(parameters["offset"] + offset + parameters["shape_factor"] * unpruned_drop + curve)

    def _compute_log_likelihood(self, observation: DropObservation) -> FloatArray:
        """Use Student's t distribution, so that one diverged trial does not move the curve."""
        shift, offset, noise = np.zeros((1, 1)), np.zeros((1, 1)), NOISE
        if observation.is_draft:
            shift, offset = self._parameters["draft_shift"], self._parameters["draft_offset"]
            noise = 1.5 * NOISE
        if observation.is_prior:
            shift, offset = shift + self._parameters["prior_shift"], offset + self._parameters["prior_offset"]
        predicted = self._compute_losses([observation.point], shift=shift, offset=offset)[:, 0]
        residual = (self.to_loss(observation.map_drop) - predicted) / noise
        if observation.type is ObservationType.OTHER_RECIPE:
            residual = np.where(residual > 0, residual / 6, residual)
        elif observation.type is ObservationType.LOWER_BOUND:
            residual = np.maximum(residual, 0)
        return -(_DEGREES_OF_FREEDOM + 1) / 2 * np.log1p(residual**2 / _DEGREES_OF_FREEDOM)


def estimate_pass_probabilities(
    points: Sequence[SizePoint], outcomes: Sequence[tuple[SizePoint, bool]], generator: np.random.Generator
) -> FloatArray:
    """Estimate the probability that a trial meets the limits on recall and on each class's drop.

    Those limits are modelled as a threshold on the compression plus a multiple of the downscaling, and a
    shift for ReLU.

    Args:
        points: The trials to predict.
        outcomes: Each finished trial, and whether it met those limits.
        generator: The source of the particles.

    Returns:
        A probability for each point. It is 1 until a trial has violated a limit.
    """
    if all(has_passed for _, has_passed in outcomes):
        return np.ones(len(points))
    threshold, coupling = generator.uniform(0, 5, (2, PARTICLE_COUNT, 1))
    relu_shift = generator.spawn(1)[0].exponential(0.5, (PARTICLE_COUNT, 1))

    def predict(predicted_points: Sequence[SizePoint]) -> FloatArray:
        return expit((threshold - _compute_position(predicted_points, coupling, relu_shift)) / _LIMIT_WIDTH)

    probabilities = predict([point for point, _ in outcomes])
    likelihoods = np.where([has_passed for _, has_passed in outcomes], probabilities, 1 - probabilities)
    # The floor allows for an outcome that noise decided.
    return softmax(np.log(likelihoods + 0.02).sum(axis=1)) @ predict(points)


def _compute_position(
    points: Sequence[SizePoint], coupling: FloatArray, relu_shift: FloatArray
) -> FloatArray:
    compression = np.array([point.compression for point in points])
    log_downscale = np.array([point.log_downscale for point in points])
    return (
        compression + coupling * log_downscale + relu_shift * np.array([point.has_relu for point in points])
    )
