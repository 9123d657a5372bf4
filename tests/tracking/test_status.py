import json

import pytest
from typer.testing import CliRunner

import slimsweep
from slimsweep.cli import app


@pytest.fixture
def write_sweep(sweep_directory, record_factory):
    def write_records(trials=None, **fields):
        sweep_directory.write_sweep(record_factory.create_sweep(**fields))
        for trial in record_factory.create_trials() if trials is None else trials:
            sweep_directory.write_trial(trial)

    return write_records


def invoke_status(directory):
    result = CliRunner().invoke(app, ["status", directory.root.path, "--json"])
    return result.exit_code, json.loads(result.stdout)


def test_status_of_finished_sweep_has_counts_pick_and_front_and_writes_nothing(write_sweep, sweep_directory):
    write_sweep(is_finished=True)
    paths = sorted(sweep_directory.local_directory.rglob("*"))
    exit_code, status = invoke_status(sweep_directory)
    assert (exit_code, status["state"], status["pick"]["trial"]) == (0, "finished", "t001")
    assert status["trials"] == {"running": 0, "complete": 3, "stopped": 0, "failed": 1}
    assert [row["trial"] for row in status["front"]] == ["t002", "t001", "base"]
    assert status["tracking"]["uri"] == f"sqlite:///{sweep_directory.root.path}/mlflow.db"
    assert status == slimsweep.status(sweep_directory.root.path).model_dump(mode="json")
    output = CliRunner().invoke(app, ["status", sweep_directory.root.path]).stdout
    assert "State   finished\nTrials  3 complete, 1 failed; 4 requested\nPick    t001" in output
    assert sorted(sweep_directory.local_directory.rglob("*")) == paths


def test_status_is_running_only_while_lock_is_held(write_sweep, sweep_directory):
    write_sweep(trials=[], is_finished=False)
    with sweep_directory.lock():
        exit_code, status = invoke_status(sweep_directory)
    assert (exit_code, status["state"], status["pick"]) == (4, "running", None)
    exit_code, status = invoke_status(sweep_directory)
    assert (exit_code, status["state"]) == (5, "incomplete")


@pytest.mark.parametrize(
    ("is_finished", "last_status", "expected"),
    [
        (None, "failed", "finished"),
        (None, "running", "incomplete"),
        (None, None, "incomplete"),
        (False, "failed", "incomplete"),
        (True, "running", "finished"),
    ],
)
def test_state_uses_recorded_outcome_or_else_trial_records(
    write_sweep, sweep_directory, record_factory, is_finished, last_status, expected
):
    trials = record_factory.create_trials()[:4]
    if last_status:
        trials.append(record_factory.create_unfinished_trial("t004", last_status))
    write_sweep(trials, is_finished=is_finished)
    assert slimsweep.status(sweep_directory.root.path).state == expected


@pytest.mark.parametrize(("base_score", "cause"), [(0.8, "t001: The loss became NaN."), (0.001, "near zero")])
def test_status_of_failed_sweep_names_cause(write_sweep, sweep_directory, record_factory, base_score, cause):
    failed_trial = record_factory.create_unfinished_trial("t001", "failed", reason="The loss became NaN.")
    write_sweep([record_factory.create_trial("base", base_score), failed_trial])
    exit_code, status = invoke_status(sweep_directory)
    assert (exit_code, status["state"]) == (1, "failed")
    assert cause in status["error"]


def test_pick_is_null_if_only_base_model_qualifies(write_sweep, sweep_directory):
    write_sweep(settings={"limits": {"max_map_drop": 0.001}})
    exit_code, status = invoke_status(sweep_directory)
    assert (exit_code, status["pick"], status["base"]["trial"]) == (0, None, "base")
    assert "the closest is t001" in status["reason"]


def test_status_prints_error_as_json(sweep_directory):
    exit_code, error = invoke_status(sweep_directory)
    assert (exit_code, error["exit_code"]) == (1, 1)
    assert "holds no sweep" in error["error"]


def test_pick_is_null_if_release_would_refuse_its_test_drop(write_sweep, sweep_directory, record_factory):
    trials = []
    for trial, score in zip(record_factory.create_trials(), (0.8, 0.5), strict=False):
        test = trial.measures.test.model_copy(
            update={"map50_95": score, "folds": (score, score + score / 100)}
        )
        trials.append(trial.model_copy(update={"measures": trial.measures.model_copy(update={"test": test})}))
    write_sweep(trials)
    status = slimsweep.status(sweep_directory.root.path)
    assert status.pick is None
    assert "On the test split, t001 has a drop of 0.3000" in status.reason
