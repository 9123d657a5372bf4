"""The built-in sparsity schedules. Each maps the run's progress, from 0 to 1, to the coefficient's factor."""

import math


def get_constant_factor(progress: float) -> float:
    """Apply no decay."""
    return 1.0


def compute_linear_factor(progress: float) -> float:
    """Decay linearly from 1 to 0.1."""
    return 1 - 0.9 * progress


def compute_cosine_factor(progress: float) -> float:
    """Decay from 1 to 0.1 along a half cosine."""
    return 0.1 + 0.45 * (1 + math.cos(math.pi * progress))


def compute_step_factor(progress: float) -> float:
    """Drop from 1 to 0.01 halfway through the run."""
    return 1.0 if progress < 0.5 else 0.01
