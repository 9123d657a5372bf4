import pytest

from sweeps.console.time_estimate import RemainingTimeEstimator

TRIAL_EPOCHS = 50
EPOCH_SECONDS = 2


def estimate_after(seconds, planned_epochs, slot_count, stopped_ids=()):
    """Simulate a sweep whose trials have `planned_epochs`. Those in `stopped_ids` end at half of theirs."""
    estimator, unstarted, running = RemainingTimeEstimator(TRIAL_EPOCHS), list(enumerate(planned_epochs)), {}
    for elapsed in range(seconds + 1):
        running = {trial_id: epochs - 1 / EPOCH_SECONDS for trial_id, epochs in running.items()}
        estimator.update(1000 + elapsed, running, len(unstarted))
        running = {
            trial_id: epochs
            for trial_id, epochs in running.items()
            if epochs > (TRIAL_EPOCHS / 2 if trial_id in stopped_ids else 0)
        }
        while unstarted and len(running) < slot_count:
            running |= [unstarted.pop(0)]
        estimator.update(1000 + elapsed, running, len(unstarted))
    return estimator.seconds


@pytest.mark.parametrize(
    ("seconds", "trial_count", "slot_count", "expected"),
    [(0, 8, 4, None), (30, 8, 4, 170), (150, 3, 1, 150), (140, 5, 4, 60), (190, 9, 8, 10), (200, 9, 8, 0)],
)
def test_estimate_equals_the_remaining_time_also_when_slots_are_idle(
    seconds, trial_count, slot_count, expected
):
    assert estimate_after(seconds, [TRIAL_EPOCHS] * trial_count, slot_count) == pytest.approx(expected)


@pytest.mark.parametrize("seconds", [10, 20, 60])
def test_drafts_do_not_shorten_the_estimate_of_full_trials(seconds):
    assert estimate_after(seconds, [10, 10] + [TRIAL_EPOCHS] * 8, 2) == pytest.approx(420 - seconds)


def test_stopped_trials_do_not_shorten_the_estimate_of_full_trials():
    assert estimate_after(60, [TRIAL_EPOCHS] * 3, 1, stopped_ids={0}) == pytest.approx(190)
