"""`warm_start` from the sweep that slimsweep 0.1.0 stored."""

import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

import slimsweep
from slimcore.errors import SlimError
from sweeps.config.schema import read_settings
from sweeps.planning import resume
from sweeps.planning.preflight import run_preflight
from sweeps.planning.resources import NodeResources
from sweeps.planning.warm_start import load_warm_start
from tracking.storage.sweep_directory import SweepDirectory

INPUTS = {"model": "best.pt", "data": "data/data.yaml"}


@pytest.fixture(autouse=True)
def prior_sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(filter="data")
    return SweepDirectory("sweep")


def create_plan(previous=None, file=None, **overrides):
    return run_preflight(read_settings(file, INPUTS | overrides), [NodeResources(cpus=2, gpus=0)], previous)


def load_priors(previous=None, **overrides):
    return load_warm_start(read_settings(None, INPUTS | {"warm_start": "sweep"} | overrides), previous)


def test_priors_are_the_pruned_trials_and_the_best_is_the_pick():
    rows = slimsweep.results("sweep").rows[1:]
    warm_start = load_priors(**{"limits.max_map_drop": 1})
    assert {trial.id: (trial.settings, trial.map_drop, trial.speedup) for trial in warm_start.trials} == {
        row.trial: (row.settings, row.map_drop, row.speedup) for row in rows
    }
    assert warm_start.batch == 16
    assert warm_start.best_trial == min(rows, key=lambda row: row.latency_ms).trial


def test_plan_is_shorter_and_resumes_after_the_prior_sweep_is_deleted(tmp_path):
    plan = create_plan(warm_start="sweep")
    assert (plan.report.trials, plan.report.drafts, plan.report.prior_trials) == (3, 0, 2)
    directory = SweepDirectory("new")
    resume.write_sweep(directory, plan, None)
    shutil.rmtree("sweep")
    for options in (
        {"warm_start": tmp_path / "sweep"},
        {"warm_start": "sweep"},
        {"file": "new/sweep.yaml"},
        {},
    ):
        resumed_plan = create_plan(directory.read_sweep(), **options)
        assert (resumed_plan.warm_start, resumed_plan.report.trials) == (plan.warm_start, 3)
        assert resume.read_resumable_sweep(directory, resumed_plan)


@pytest.mark.starts_ray
def test_warm_sweep_searches_shapes_and_releases_the_unpruned_model_at_one(run_cli):
    from ultralytics import YOLO

    prior_pick = min(slimsweep.results("sweep").rows[1:], key=lambda row: row.latency_ms)
    arguments = ["--model=best.pt", "--data=data/data.yaml", "--out=new", "--warm-start=sweep", "--trials=2"]
    arguments += ["--max-map-drop=1", "--set=search.imgsz=[[32, 64]]", "--set=stop_early=false"]
    arguments += ["--set=extend_pick=true"]
    arguments += ["--set=finetune.epochs=1", "--set=sparse.epochs=1", "--set=resources.parallel=1"]
    output = run_cli("run", *arguments, "--set=prune.measure=flops", "--set=search.criterion=gamma").stdout
    assert "2 trials from 2 earlier ones" in output

    base, resized, trial, extension = slimsweep.results("new").rows
    assert [(row.trial, row.imgsz) for row in (base, resized, trial)] == [
        ("base", 64),
        ("base-32x64", (32, 64)),
        ("t001", (32, 64)),
    ]
    assert (resized.params, resized.gflops) == pytest.approx((base.params, base.gflops / 2))
    assert resized.map_drop == pytest.approx(base.map50_95 - resized.map50_95)
    assert resized.latency_ms != base.latency_ms
    assert trial.settings["ratio"] == prior_pick.settings["ratio"]
    assert (extension.extends, extension.epochs, extension.gflops) == ("t001", 2, trial.gflops)

    release = slimsweep.release("new", "resized", trial=resized.trial)
    assert release.artifacts[1].map50_95 == pytest.approx(resized.map50_95, abs=0.01)
    model = YOLO("resized/model.onnx")
    model.predict(np.zeros((90, 160, 3), np.uint8))
    assert list(model.predictor.imgsz) == [32, 64]


def test_path_in_a_sweep_file_is_relative_to_that_file(tmp_path):
    Path("configs").mkdir()
    Path("configs/sweep.yaml").write_text("warm_start: ../sweep\n")
    assert read_settings("configs/sweep.yaml", INPUTS).warm_start == str(tmp_path / "sweep")


def test_unusable_warm_start_is_refused_with_its_cause(prior_sweep):
    sweep = prior_sweep.read_sweep()
    with pytest.raises(SlimError, match=r"warm_start cannot be used.*data holds no sweep"):
        slimsweep.check(**INPUTS, warm_start="data")
    with pytest.raises(SlimError, match="is the sweep that --out would resume"):
        load_priors(sweep)
    prior_sweep.write_sweep(sweep.model_copy(update={"task": "obb"}))
    with pytest.raises(SlimError, match="is obb, but this model's is detect"):
        create_plan(warm_start="sweep")
    for file in Path("sweep/trials").glob("t*.json"):
        file.unlink()
    with pytest.raises(SlimError, match="has no complete trial"):
        load_priors()
