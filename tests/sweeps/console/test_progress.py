import io
from types import SimpleNamespace

from rich.console import Console

from sweeps.console import progress
from sweeps.execution.trial_state import Phase, TrialState
from sweeps.planning.deadline import Deadline
from tracking.records import TrialRecord


def test_progress_that_a_resumed_stage_restores_is_not_timed(monkeypatch):
    """Two trials train an epoch in 10 s. The second resumes at epoch 80 of 100."""
    clock, output = SimpleNamespace(now=0), io.StringIO()
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    records = [TrialRecord(id=trial_id, status="running", started=0) for trial_id in ("t001", "t002")]
    states = [
        TrialState(record=record.model_copy(update={"prune": True}), phase=Phase.RUNNING, stage="finetune")
        for record in records
    ]
    reporter = progress.ProgressReporter(
        Console(file=output),
        SimpleNamespace(trials=2),
        SimpleNamespace(list_trials=lambda: records),
        {"sparse": 15, "finetune": 100},
        Deadline(None),
    )
    reporter.report_trial(states[1])
    for epoch in range(1, 10):
        clock.now = 10 * epoch
        for state, first_epoch in zip(states, (0, 80), strict=True):
            state.set_progress("finetune", (first_epoch + epoch) / 100)
            reporter.report_trial(state)
    # The first trial has 91 epochs left.
    assert output.getvalue().splitlines()[-1].endswith("89%; 0 of 2 trials done, about 0:15:10 left")
