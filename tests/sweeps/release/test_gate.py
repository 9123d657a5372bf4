import json
import re
import shlex

import pytest
from typer.testing import CliRunner

import slimsweep
from slimcore.errors import LimitError, SlimError
from slimsweep.cli import app
from sweeps.release.options import ReleaseOptions
from sweeps.release.plan import select_trial
from tests.sweeps.release.helpers import read_directory_contents, run_release, update_sweep
from tracking.limits import Limits


@pytest.mark.parametrize("options", [{}, {"trial": "base", "unmeasured": True}])
def test_release_rejects_unusable_baseline(create_sweep, output_directory, options):
    completed_sweep = create_sweep(base_score=0.005)
    with pytest.raises(
        SlimError, match=re.escape(slimsweep.results(completed_sweep.root.path).baseline_error)
    ):
        run_release(completed_sweep, output_directory, **options)
    assert not output_directory.exists()


def test_release_checks_size_limits_before_finetuning(completed_sweep, output_directory):
    progress_events = []
    with pytest.raises(SlimError, match="over --max-params 1"):
        run_release(
            completed_sweep,
            output_directory,
            trial="t001",
            max_params=1,
            finetune_epochs=1,
            watch=progress_events.append,
        )
    assert not progress_events


def test_release_exceeding_limit_preserves_previous_release(create_sweep, output_directory, expected_results):
    run_release(create_sweep(), output_directory, unmeasured=True)
    snapshot = read_directory_contents(output_directory)
    completed_sweep = create_sweep(base_score=expected_results["score"] + 0.07)
    violation = (
        r"model.onnx of t002 has a drop of 0.0700 in mAP50-95, which is 0.0200 over --max-map-drop 0.05\."
    )
    with pytest.raises(SlimError, match=f"{violation}.* t001 scores 0.0400 higher"):
        run_release(completed_sweep, output_directory, max_map_drop=0.05, overwrite=True)
    with pytest.raises(SlimError, match=r"0.0500 over --max-map-drop 0.02\."):
        run_release(completed_sweep, output_directory, trial="t001", overwrite=True)
    assert read_directory_contents(output_directory) == snapshot


def test_latency_limit_applies_to_artifact_only_on_sweep_host(
    create_sweep, output_directory, expected_results
):
    """The stored latency of t001 is far below the latency of its artifact."""
    understated_latency = {"median_ms": 1e-6, "base_median_ms": 2e-6}
    with pytest.raises(
        SlimError, match=r"model.onnx of t001 has [\d.]+ ms on host CPU.* over --max-latency-ms"
    ) as raised:
        run_release(
            create_sweep(conditions=expected_results["conditions"] | understated_latency),
            output_directory,
            trial="t001",
            max_latency_ms=1e-5,
        )
    assert not output_directory.exists()
    # Compared with the understated baseline latency, every measurement counts as disturbed.
    assert re.search("upper bound.* when host CPU is idle", str(raised.value))
    with pytest.raises(SlimError, match=r"model.pt of t001 has 5.000 ms.* 4\. Relax the limit"):
        run_release(create_sweep(), output_directory, trial="t001", max_latency_ms=4)
    other_host_sweep = create_sweep(conditions={"median_ms": 1e-6, "base_median_ms": 2e-6})
    assert (
        run_release(other_host_sweep, output_directory, trial="t001", max_latency_ms=1e-5)
        .artifacts[1]
        .latency_ms
        > 1e-5
    )


def test_latency_limit_rejects_trial_without_measurement(completed_sweep, output_directory):
    completed_sweep.write_trial(
        completed_sweep.read_trials()[1].model_copy(update={"timings": {}, "shape": "s"})
    )
    with pytest.raises(SlimError, match="t001 has no latency measurement on host CPU") as raised:
        run_release(completed_sweep, output_directory, trial="t001", max_latency_ms=100, unmeasured=True)
    app(shlex.split(re.search("`slimsweep (.*)`", str(raised.value))[1]), standalone_mode=False)
    assert (
        run_release(
            completed_sweep, output_directory, trial="t001", max_latency_ms=100, unmeasured=True
        ).row.latency_ms
        > 0
    )


def set_sweep_limits(directory, **limits):
    update_sweep(directory, settings=directory.read_sweep().settings | {"limits": limits})


@pytest.mark.parametrize("options", [{"max_map_drop": 0.005}, {"trial": "base"}])
def test_release_rejects_base_model_without_allow_base(completed_sweep, output_directory, options):
    with pytest.raises(LimitError, match=r"base model.*add --allow-base"):
        run_release(completed_sweep, output_directory, alias="production", **options)
    assert not output_directory.exists()
    released = run_release(completed_sweep, output_directory, unmeasured=True, allow_base=True, **options)
    assert (released.trial, released.version) == ("base", 1)
    assert "--allow-base" in released.arguments


@pytest.mark.parametrize(
    ("limits", "flag"),
    [
        ({"max_map_drop": 0.02}, "--max-map-drop 0.02"),
        ({"max_latency_ms": 1}, "--max-latency-ms 1"),
        ({"max_params": 1000}, "--max-params 1000"),
    ],
)
def test_explicit_trial_is_checked_against_sweep_limits(completed_sweep, output_directory, limits, flag):
    set_sweep_limits(completed_sweep, **limits)
    with pytest.raises(LimitError, match=f"model.pt of t002 .* over {flag}"):
        run_release(completed_sweep, output_directory, trial="t002", unmeasured=True)
    assert not output_directory.exists()


def test_limit_flag_overrides_sweep_limit_for_explicit_trial(completed_sweep, output_directory):
    set_sweep_limits(completed_sweep, max_map_drop=0.02)
    released = run_release(
        completed_sweep, output_directory, trial="t002", max_map_drop=0.06, unmeasured=True
    )
    assert released.trial == "t002"


def test_release_selects_optimized_model_if_base_is_most_accurate_within_budget(record_factory):
    sweep, trials = record_factory.create_sweep(), record_factory.create_trials()
    limits = Limits(max_latency_ms=20)
    assert select_trial(sweep, trials, ReleaseOptions(), limits).trial.id == "t001"
    assert select_trial(sweep, trials, ReleaseOptions(allow_base=True), limits).trial.id == "base"
    slower_trials = [trials[0], record_factory.create_trial("t001", 0.79, 12)]
    with pytest.raises(LimitError, match="add --allow-base"):
        select_trial(sweep, slower_trials, ReleaseOptions(), limits)


@pytest.mark.parametrize(
    ("flags", "expected_code", "cause"),
    [
        (["--max-map-drop=0.005"], 3, "--allow-base"),
        (["--max-params=10"], 3, "No model meets"),
        (["--trial=t002", "--max-map-drop=0.02"], 3, "Nothing was released"),
        (["--trial=t009"], 1, "not a finished trial"),
    ],
)
def test_release_json_reports_error_with_exit_code(
    completed_sweep, output_directory, flags, expected_code, cause
):
    arguments = ["release", completed_sweep.root.path, f"--out={output_directory}", "--unmeasured", "--json"]
    result = CliRunner().invoke(app, [*arguments, *flags])
    error = json.loads(result.stdout)
    assert result.exit_code == error["exit_code"] == expected_code
    assert cause in error["error"]
    assert not output_directory.exists()
