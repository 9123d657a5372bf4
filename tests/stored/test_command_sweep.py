"""`run` with a command target, on the half-finished sweep of `test_resume.py`."""

from pathlib import Path

import pytest

import slimsweep
from slimcore.errors import SlimError
from tests.stored.test_resume import read_trials, resume_sweep, stored_sweep  # noqa: F401
from tracking.storage.sweep_directory import SweepDirectory

SCRIPT = """#!/bin/sh
size=$(wc -c < "$1")
echo "$size" >> calls
if [ -e offline ] && [ "$(wc -l < calls)" -gt "$(cat offline)" ]; then echo "board offline" >&2; exit 7; fi
echo "{\\"latency_ms\\": [$size]}"
"""
"""Reports a model's file size as its latency. It fails after as many calls as the file `offline` says."""


def test_failing_command_loses_no_trial_and_each_model_is_measured_once(tmp_path, monkeypatch):
    monkeypatch.setattr("sweeps.trust.get_cache_directory", lambda name: tmp_path / "cache" / name)
    Path("measure").write_text(SCRIPT)
    Path("measure").chmod(0o755)
    settings = {"targets.board": {"runtime": "command", "command": "./measure {onnx}"}, "trials": 3}
    Path("offline").write_text("0")
    with pytest.raises(SlimError, match=r"board cannot be used.*status 7.*board offline"):
        resume_sweep(settings)
    assert SweepDirectory("sweep").read_sweep().targets == ("host CPU",)

    Path("calls").unlink()
    # The check runs on the untrained architecture, so the trained base model is the second call.
    Path("offline").write_text("2")
    resume_sweep(settings)
    trials = read_trials().values()
    assert [trial.status for trial in trials] == ["complete"] * 4
    assert [trial.id for trial in trials if "board" in trial.timings] == ["base"]
    assert "t003 has no latency on board" in Path("sweep/driver.log").read_text()
    assert "board offline" in Path("sweep/driver.log").read_text()

    Path("calls").unlink()
    Path("offline").unlink()
    slimsweep.retime("sweep", target="board")
    sizes = {trial.id: Path("sweep", trial.onnx).stat().st_size for trial in trials}
    assert {name: trial.timings["board"].median_ms for name, trial in read_trials().items()} == pytest.approx(
        sizes, rel=0.01
    )
    assert len(Path("calls").read_text().split()) == len({trial.shape for trial in trials})
