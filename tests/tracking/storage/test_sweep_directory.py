import math

import pytest

from slimcore.errors import SlimError
from tracking.storage.sweep_directory import SweepDirectory


def test_read_trials_returns_creation_order(sweep_directory, record_factory):
    trials = [record_factory.create_trial(name) for name in ("base", "t002", "t999", "t1000")]
    for trial in reversed(trials):
        sweep_directory.write_trial(trial)
    assert sweep_directory.read_trials() == trials


def test_non_finite_metrics_round_trip(sweep_directory, record_factory):
    sweep_directory.write_trial(
        record_factory.create_trial("t001", math.nan, curves=record_factory.create_curves(math.inf))
    )
    (trial,) = sweep_directory.read_trials()
    assert math.isnan(trial.measures.val.map50_95)
    assert trial.curves["finetune"][0].values["box"] == math.inf


def test_lock_excludes_second_driver_until_released(sweep_directory):
    second_driver = SweepDirectory(sweep_directory.root.path)
    with sweep_directory.lock(), pytest.raises(SlimError, match="already running"), second_driver.lock():
        pass
    with second_driver.lock():
        pass


@pytest.mark.parametrize(
    ("content", "message"), [(None, "holds no sweep"), (b"{", "damaged"), (b'{"format": 99}', "newer")]
)
def test_read_sweep_rejects_missing_damaged_or_newer_record(sweep_directory, content, message):
    if content:
        (sweep_directory.root / "sweep.json").write(content)
    with pytest.raises(SlimError, match=message):
        sweep_directory.read_sweep()


def test_read_trials_ignores_stray_files_with_warning(sweep_directory, record_factory, caplog):
    trials = [record_factory.create_trial("base"), record_factory.create_trial("t005")]
    for trial in trials:
        sweep_directory.write_trial(trial)
    (sweep_directory.root / "trials/t005 (1).json").write((sweep_directory.root / "trials/t005.json").read())
    (sweep_directory.root / "trials/notes.json").write(b"[]")
    assert sweep_directory.read_trials() == trials
    assert "t005 (1).json" in caplog.text


def test_repair_records_restores_a_copy_and_keeps_damaged_content(sweep_directory, record_factory):
    trials = [
        record_factory.create_trial("base"),
        record_factory.create_trial("t001"),
        record_factory.create_trial("t002"),
    ]
    for trial in trials:
        sweep_directory.write_trial(trial)
    (sweep_directory.root / "trials/t001 (1).json").write((sweep_directory.root / "trials/t001.json").read())
    for name in ("t001", "t002"):
        (sweep_directory.root / f"trials/{name}.json").write(b"{")
    with pytest.raises(SlimError, match=r"t001\.json is damaged"):
        sweep_directory.read_trials()
    sweep_directory.repair_records(lambda _: None)
    assert sweep_directory.read_trials() == trials[:2]
    assert (sweep_directory.root / "trials/t002.json.damaged").read() == b"{"


def test_write_sweep_keeps_an_edited_settings_file(sweep_directory, record_factory):
    for trial_count in (1, 2):
        sweep_directory.write_sweep(
            record_factory.create_sweep().model_copy(update={"settings": {"trials": trial_count}})
        )
    assert sweep_directory.settings.read() == b"trials: 2\n"
    sweep_directory.settings.write(b"trials: 3  # edited\n")
    sweep_directory.write_sweep(record_factory.create_sweep())
    assert sweep_directory.settings.read() == b"trials: 3  # edited\n"
