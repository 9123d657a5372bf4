import errno
import logging

import pytest

from slimcore.errors import SlimError
from slimcore.results import EpochMetrics
from sweeps.execution.stepper import TrialStepper
from sweeps.pipeline import events
from tracking.storage.path import StorageError, StoragePath


@pytest.fixture
def create_stepper(tmp_path):
    # With this many slots, no step ends for its duration or for the progress display.
    return lambda pipeline: TrialStepper(
        "t001", pipeline, StoragePath.from_uri(tmp_path), device="untimed", slot_count=1000
    )


def create_progress_event(progress, **values):
    fields = {"trial_id": "t001", "stage": "finetune", "progress": progress}
    if values:
        return events.EpochCompleted(epochs=(EpochMetrics(epoch=1, values=values),), **fields)
    return events.StageProgressed(**fields)


def test_step_merges_progress_keeps_epochs_and_ends_at_a_score(create_stepper):
    unscored, scored = create_progress_event(0.2, lr=1), create_progress_event(0.5, map50_95=0.5)

    def run_pipeline():
        logging.getLogger("slimcore.training.state").warning("Training runs %s.", "eagerly")
        yield from (create_progress_event(0.1), unscored, create_progress_event(0.3), scored)
        raise AssertionError("The step has passed a rung.")

    warning, durations, *others = create_stepper(run_pipeline()).run_step()
    assert warning == events.WarningLogged(trial_id="t001", message="Training runs eagerly.")
    assert set(durations.seconds) == {"starting", "finetune"}
    assert others == [unscored, scored]


@pytest.mark.parametrize(
    ("error", "is_fatal", "is_corrupted"),
    [
        (SlimError("cause"), False, False),
        (StorageError("cause"), True, False),
        (OSError(errno.ENOSPC, "cause"), True, False),
        (RuntimeError("cause"), False, True),
    ],
)
def test_exception_becomes_a_failure_event(create_stepper, tmp_path, error, is_fatal, is_corrupted):
    def run_pipeline():
        yield events.StageStarted(trial_id="t001", stage="prune")
        raise error

    stepper = create_stepper(run_pipeline())
    failure = stepper.run_step()[-1]
    assert (failure.is_fatal, stepper.is_process_corrupted) == (is_fatal, is_corrupted)
    assert failure.reason.startswith("prune: ")
    assert failure.reason.endswith("cause")
    assert "in run_pipeline" in failure.traceback
    assert (tmp_path / "trials/t001.log").read_text() == failure.traceback
