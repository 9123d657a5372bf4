"""A sweep's time limit."""

import math
import statistics
import time
from collections import deque

from slimcore.config.duration import parse_duration

_SHUTDOWN_RESERVE_S = 10
"""Time reserved for the last latency measurement, the report and the MLflow sync."""


class Deadline:
    """Decides whether another trial can start, and when running trials must stop.

    Args:
        time_limit: A duration from now, such as `2h`. If None, the deadline never expires.
    """

    def __init__(self, time_limit: str | None) -> None:
        self._expiry_time = math.inf
        if time_limit:
            self._expiry_time = time.monotonic() + parse_duration(time_limit) - _SHUTDOWN_RESERVE_S
        self._trial_durations: deque[float] = deque(maxlen=8)

    def record_trial_duration(self, seconds: float) -> None:
        """Record the wall-clock duration of a finished trial."""
        self._trial_durations.append(seconds)

    def can_start_trial(self) -> bool:
        """Return whether the remaining time exceeds the median duration of the recent trials."""
        return statistics.median_low(self._trial_durations or [0]) < self.get_remaining_seconds()

    def is_last_round(self) -> bool:
        """Return whether a trial that starts now would leave no time for another one after it."""
        return 2 * statistics.median_low(self._trial_durations or [0]) > self.get_remaining_seconds()

    def is_expired(self) -> bool:
        """Return whether only the shutdown reserve, or less, remains of the time limit."""
        return self.get_remaining_seconds() <= 0

    def get_remaining_seconds(self) -> float:
        """Return the time until expiry, which is infinite without a limit and negative after expiry."""
        return self._expiry_time - time.monotonic()
