"""Latency under continuous load, which shows thermal and power throttling."""

import itertools
import math
import statistics
from collections.abc import Sequence

from slimcore.config.duration import parse_duration
from slimcore.errors import SlimError
from slimcore.results import LatencyMeasurement, Result

MAX_DURATION_S = 1800
WINDOW_COUNT = 10
MAX_SUSTAINED_SLOWDOWN = 1.15
"""A larger factor is reported as throttling."""


class LatencyWindow(Result):
    """The runs in one part of a sustained measurement."""

    end_s: float
    """The run time from the start of the measurement to the end of this window."""
    median_ms: float


class SustainedLatency(Result):
    """A model's latency while it runs without a pause."""

    windows: tuple[LatencyWindow, ...]
    runs: int
    slowdown: float
    """The last window's median, divided by that of the short measurement before it."""
    is_throttled: bool
    """Whether `slowdown` exceeds `MAX_SUSTAINED_SLOWDOWN`. Other load on the target has the same effect."""


class SustainedMeasurement(LatencyMeasurement):
    """A short measurement, and the sustained one that followed it."""

    sustained: SustainedLatency


def parse_sustained_duration(duration: str | float) -> float:
    """Return the seconds in `duration`, which is a number of seconds or text such as `60s` or `5m`.

    Raises:
        SlimError: It is malformed, not positive, or longer than `MAX_DURATION_S`.
    """
    try:
        duration_s = parse_duration(duration) if isinstance(duration, str) else duration
    except ValueError as error:
        raise SlimError(f"--sustained: {error}") from None
    if not 0 < duration_s <= MAX_DURATION_S:
        raise SlimError(f"--sustained must be positive and at most {MAX_DURATION_S // 60}m, got {duration}.")
    return duration_s


def summarize_sustained_runs(wall_ms: Sequence[float], initial_ms: float) -> SustainedLatency:
    """Split consecutive runs into up to `WINDOW_COUNT` windows of equal duration.

    Args:
        wall_ms: The time of each run, in order.
        initial_ms: The model's latency before the first run.
    """
    end_times_ms = list(itertools.accumulate(wall_ms))
    windows = []
    for _, group in itertools.groupby(
        zip(end_times_ms, wall_ms, strict=True),
        key=lambda run: math.ceil(WINDOW_COUNT * (run[0] / end_times_ms[-1])),
    ):
        window_end_times_ms, window_wall_ms = zip(*group, strict=True)
        windows.append(
            LatencyWindow(end_s=window_end_times_ms[-1] / 1000, median_ms=statistics.median(window_wall_ms))
        )
    slowdown = windows[-1].median_ms / initial_ms
    return SustainedLatency(
        windows=tuple(windows),
        runs=len(wall_ms),
        slowdown=slowdown,
        is_throttled=slowdown > MAX_SUSTAINED_SLOWDOWN,
    )
