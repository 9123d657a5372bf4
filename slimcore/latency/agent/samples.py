"""The run times of one model in one measurement, and their statistics."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, field

WINDOW_COUNT = 15
MIN_WINDOW_SIZE = 5
PREEMPTION_TOLERANCE = 1.1
"""A run was preempted if its wall time exceeds its CPU time by more than this factor."""


@dataclass
class LatencySamples:
    """The wall and CPU time of each run, in milliseconds."""

    wall_ms: list[float] = field(default_factory=list)
    cpu_ms: list[float] = field(default_factory=list)
    """For each run, if one CPU thread does all the work. Otherwise empty, as it would not show preemption."""

    def select_runs(self) -> list[float]:
        """Return the wall times of the runs that were not preempted, or of all runs if those are too few."""
        return self._list_uninterrupted_runs() or self.wall_ms

    def compute_median(self) -> float:
        """Return the median of the fastest window of the selected runs."""
        return compute_min_window_median(self.select_runs())

    def compute_p95(self) -> float:
        """Return the 95th percentile of the selected runs."""
        return statistics.quantiles(self.select_runs(), n=20, method="inclusive")[-1]

    def compute_preemption(self) -> float:
        """Return the ratio of wall time to CPU time if the selected runs were preempted, and otherwise 1."""
        if not sum(self.cpu_ms) or self._list_uninterrupted_runs():
            return 1.0
        return max(1.0, sum(self.wall_ms) / sum(self.cpu_ms))

    def compute_slowdown(self) -> float:
        """Return the factor by which the runs show that load slowed `compute_median`, which is at least 1."""
        runs = sorted(self.select_runs())
        # The 2nd percentile, and never the minimum, so that one outlier is not the reference.
        fast_ms = runs[max(1, len(runs) // 50)]
        return max(self.compute_preemption(), self.compute_median() / fast_ms)

    def _list_uninterrupted_runs(self) -> list[float]:
        """Return an empty list unless there are enough for one window."""
        runs = [wall for wall, cpu in zip(self.wall_ms, self.cpu_ms) if wall <= PREEMPTION_TOLERANCE * cpu]
        return runs if len(runs) >= MIN_WINDOW_SIZE else []


def compute_min_window_median(times_ms: list[float]) -> float:
    """Return the lowest median of any window of consecutive runs.

    Contention for the machine's caches is intermittent, and slows a large model more than a small one.
    """
    window_size = max(MIN_WINDOW_SIZE, len(times_ms) // WINDOW_COUNT)
    starts = range(0, max(1, len(times_ms) - window_size + 1), window_size)
    return min(statistics.median(times_ms[start : start + window_size]) for start in starts)
