"""Estimates a running sweep's remaining time from the progress of its trials."""

from collections.abc import Mapping

MIN_OBSERVED_FRACTION = 0.05
"""The remaining time is estimated once this fraction of a trial's epochs has been observed."""


class RemainingTimeEstimator:
    """Measures an epoch's duration as the slot time that the observed epochs took.

    It counts epochs and not trials, because drafts and stopped trials are shorter than the others.

    Args:
        trial_epochs: The epoch count that is assumed for a trial that has not started.
    """

    def __init__(self, trial_epochs: int) -> None:
        self.seconds: float | None = None
        """The estimate at the last update, or None until enough progress has been observed."""
        self._trial_epochs = trial_epochs
        self._slot_seconds = self._observed_epochs = self._last_update_time = 0.0
        self._slot_count = 1
        self._remaining_epochs: Mapping[str, float] = {}

    def update(
        self, current_time: float, remaining_epochs: Mapping[str, float], unstarted_count: int
    ) -> None:
        """Take in the state of the sweep.

        Args:
            current_time: The monotonic time.
            remaining_epochs: One entry for each running trial. A decrease under the same key is training.
            unstarted_count: The number of trials that have not started.
        """
        self._slot_seconds += len(self._remaining_epochs) * (current_time - self._last_update_time)
        self._observed_epochs += sum(
            max(0, self._remaining_epochs.get(key, 0) - epochs) for key, epochs in remaining_epochs.items()
        )
        self._last_update_time, self._remaining_epochs = current_time, remaining_epochs
        self._slot_count = max(self._slot_count, len(remaining_epochs))
        if self._observed_epochs < MIN_OBSERVED_FRACTION * self._trial_epochs:
            return
        total_epochs = sum(remaining_epochs.values()) + unstarted_count * self._trial_epochs
        # Idle slots cannot help with the last trials.
        longest_epochs = max([self._trial_epochs if unstarted_count else 0, *remaining_epochs.values()])
        epoch_seconds = self._slot_seconds / self._observed_epochs
        self.seconds = epoch_seconds * max(total_epochs / self._slot_count, longest_epochs)
