"""Resuming a sweep that slimsweep 0.1.0 left half finished, with Ultralytics 8.4.190.

The archive is never regenerated. Its base model was trained from `net.yaml`, t001 and t002 are complete,
and the sweep was killed while t003 was fine-tuning. The report and MLflow's store are left out.
"""

import dataclasses
import functools
import json
import shutil
import tarfile
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
from optuna.samplers import NSGAIISampler

import slimsweep
from slimcore import stages
from slimcore.api import load_model_and_dataset
from slimcore.errors import SlimError
from slimcore.hardware import Hardware
from slimcore.latency.target import Target
from slimcore.results import LayerLatencyModel
from slimcore.yolo import checkpoint, evaluator
from slimcore.yolo.evaluator import get_evaluator_version
from sweeps import driver
from sweeps.execution.controller import Decision
from sweeps.execution.stepper import TrialStepper
from sweeps.latency.connections import connect_targets
from sweeps.pipeline import stages as pipeline_stages
from sweeps.pipeline.cache import load_stored_checkpoint
from sweeps.pipeline.locks import StageLockManager
from sweeps.pipeline.runner import TrialPipeline
from sweeps.planning import preflight
from sweeps.planning.rescoring import acquire_sweep_hardware, find_stale_trials, update_stored_scores
from tracking.publisher import ResultPublisher
from tracking.storage.integrity import DamagedFileError, find_damaged_weights, verify_stored_file
from tracking.storage.sweep_directory import SweepDirectory, dump_settings

EXPENSIVE_FUNCTIONS = [
    (stages, "train_from_scratch"),
    (stages, "sparsify_model"),
    (stages, "finetune_model"),
    (pipeline_stages, "apply_pruning_step"),
    (pipeline_stages, "export_onnx"),
    (driver, "measure_layer_latency_model"),
]


def run_trials_in_process(controller, context, resources, callbacks):
    """Replaces Ray, so that a test can count calls. `tests/sweeps` resumes through Ray."""
    hardware = Hardware.acquire("cpu", 1)
    while trial := controller.create_next_trial():
        pipeline = TrialPipeline(context, trial, hardware, StageLockManager(context.root))
        stepper = TrialStepper(trial.id, pipeline.run(), context.root)
        decision = Decision.CONTINUE
        while decision is not Decision.STOP:
            for event in stepper.run_step():
                decision = controller.handle_event(event)
            while decision is Decision.WAIT and not controller.release_waiting_trials():
                time.sleep(0.02)
        stepper.close()


@pytest.fixture(autouse=True)
def stored_sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tarfile.open(Path(__file__).with_name("format-1-unfinished.tar.xz")) as archive:
        archive.extractall(filter="data")
    monkeypatch.setattr("slimcore.latency.client.BENCHMARK_DURATION_S", 0.05)
    monkeypatch.setattr(driver, "run_trials", run_trials_in_process)
    # The MLflow sync has its own tests, and would take most of the time here.
    monkeypatch.setattr(driver, "MLFLOW_SYNC_DELAY_S", 3600)
    monkeypatch.setattr(
        ResultPublisher, "publish_final_results", lambda publisher, warn: publisher.write_reports(live=False)
    )
    # The archive's latency model belongs to the CPU that wrote it, which need not be this one.
    base_file = Path("sweep/trials/base.json")
    base = json.loads(base_file.read_text())
    base["timings"]["host CPU"]["device"] = get_host_device_name()
    base_file.write_text(json.dumps(base))


@functools.cache
def get_host_device_name():
    with connect_targets({"host CPU": Target()}) as devices:
        return devices["host CPU"].conditions.device


@pytest.fixture
def call_counts(monkeypatch):
    counts = Counter()

    def count_calls(module, name):
        original = getattr(module, name)

        def call_and_count(*args, **kwargs):
            counts[name] += 1
            return original(*args, **kwargs)

        monkeypatch.setattr(module, name, call_and_count)

    for module, name in EXPENSIVE_FUNCTIONS:
        count_calls(module, name)
    return counts


def resume_sweep(settings=None, file="sweep/sweep.yaml"):
    inputs = {"model": "net.yaml", "data": "data/data.yaml"}
    return slimsweep.run(file, out="sweep", settings=settings, quiet=True, **inputs)


def read_trials():
    return {trial.id: trial for trial in SweepDirectory("sweep").read_trials()}


def update_trial(trial_id, **fields):
    SweepDirectory("sweep").write_trial(read_trials()[trial_id].model_copy(update=fields))


def read_dataset():
    return load_model_and_dataset(Path("net.yaml"), "data/data.yaml", imgsz=64, trust_model=False)[1]


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:1000])


def flip_tensor_bit(path):
    content = bytearray(path.read_bytes())
    weights = next(checkpoint.load_checkpoint(path).model.parameters()).detach().numpy().tobytes()
    content[content.index(weights)] ^= 1
    path.write_bytes(content)


def corrupt_archive_header(path):
    """Set the disk number of one member, which torch checks and `zipfile` ignores."""
    content = bytearray(path.read_bytes())
    content[content.rindex(b"PK\x01\x02") + 34] = 7
    path.write_bytes(content)


def replace_weights(path):
    model = checkpoint.load_checkpoint(path)
    next(model.model.parameters()).data.mul_(2)
    checkpoint.save_checkpoint(model, path)


def write_sweep_file(*removed_keys):
    """Write the stored settings without `removed_keys`, so that those take today's defaults."""
    settings = SweepDirectory("sweep").read_sweep().settings
    for section, name in (key.split(".") for key in removed_keys):
        del settings[section][name]
    Path("settings.yaml").write_bytes(dump_settings(settings))
    return "settings.yaml"


@pytest.mark.parametrize(("gpus", "expected_device"), [(0, "cpu"), (None, None), (1, None)])
def test_rescoring_uses_no_gpu_if_the_sweep_has_none(gpus, expected_device, monkeypatch):
    sweep = SweepDirectory("sweep").read_sweep()
    sweep.settings["resources"]["gpus"] = gpus
    monkeypatch.setattr(Hardware, "acquire", lambda device: device)
    assert acquire_sweep_hardware(sweep) == expected_device


def test_resume_repeats_no_finished_work_and_rescores_stale_trials(call_counts, monkeypatch):
    monkeypatch.setattr(driver, "describe_undetected_classes", lambda *_: "Two classes are undetected")
    before, versions = read_trials(), SweepDirectory("sweep").read_sweep().versions
    [state_file] = Path("sweep/stages").glob("finetune-*/resume.pt")
    saved_curve = torch.load(state_file)["curve"]
    assert [trial.status for trial in before.values()] == ["complete"] * 3 + ["running"]

    resume_sweep(file=write_sweep_file("train.cuda_graph"))

    after, sweep = read_trials(), SweepDirectory("sweep").read_sweep()
    assert call_counts == {"finetune_model": 1}
    assert Path("sweep/driver.log").read_text().count("Two classes are undetected.") == 1
    curve = after["t003"].curves["finetune"]
    assert 0 < len(saved_curve) < len(curve) == 12
    assert [epoch.values for epoch in curve[: len(saved_curve)]] == [epoch["values"] for epoch in saved_curve]
    assert (curve[0].evaluator, curve[-1].evaluator) == (None, get_evaluator_version())
    for trial_id in ("base", "t001", "t002"):
        old, new = before[trial_id], after[trial_id]
        assert (new.weights, new.ended, new.curves) == (old.weights, old.ended, old.curves)
        model = checkpoint.load_checkpoint(Path("sweep", new.weights))
        expected = stages.evaluate_model(model, read_dataset(), Hardware.acquire("cpu", 1), 8)
        assert new.measures.val == expected.val != old.measures.val
    assert {trial.measures.evaluator for trial in after.values()} == {get_evaluator_version()}
    assert sweep.versions == versions
    assert versions["ultralytics"] == "8.4.190" != sweep.later_versions[-1]["ultralytics"]


def test_scores_become_stale_with_each_new_evaluator(call_counts, monkeypatch):
    directory = SweepDirectory("sweep")
    update_stored_scores(directory, read_dataset(), trust=False)
    assert find_stale_trials(directory.read_trials()) == []
    assert str(read_trials()["t001"].measures.val.map50_95)[:6] in Path("sweep/trials.csv").read_text()
    with directory.lock():
        update_stored_scores(directory, read_dataset(), trust=False)

    monkeypatch.setattr("ultralytics.__version__", "99.0")
    assert [trial.id for trial in find_stale_trials(directory.read_trials())] == ["base", "t001", "t002"]
    old_measures = read_trials()["t001"].measures
    update_stored_scores(directory, read_dataset(), trust=False)
    assert "99.0" in read_trials()["t001"].measures.evaluator
    assert call_counts == {}

    update_trial("t001", measures=old_measures)
    with pytest.raises(SlimError, match="different evaluators"):
        slimsweep.pick("sweep")


@pytest.mark.parametrize("module", ["yolo/validation.py", "data/reader.py", "stages.py"])
def test_evaluator_version_follows_the_evaluation_code(module):
    package = Path(stages.__file__).parent
    for name in ("same", "edited"):
        shutil.copytree(package, name, ignore=shutil.ignore_patterns("__pycache__"))
    with Path("edited", module).open("a") as file:
        file.write("FOLDS = 10\n")
    assert evaluator.compute_source_digest(Path("same").resolve()) in get_evaluator_version()
    assert evaluator.compute_source_digest(Path("edited").resolve()) not in get_evaluator_version()


@pytest.mark.parametrize(
    "damage", [Path.unlink, truncate_file, flip_tensor_bit, corrupt_archive_header, replace_weights]
)
def test_damaged_format_1_weights_are_refused_by_name(damage):
    weights = read_trials()["t001"].weights
    damage(Path("sweep", weights))
    with pytest.raises(DamagedFileError, match=weights):
        load_stored_checkpoint(SweepDirectory("sweep").root, weights, trust=False)


def test_resume_rebuilds_only_what_is_damaged(call_counts):
    before, root = read_trials(), SweepDirectory("sweep").root
    replace_weights(Path("sweep", before["t001"].weights))
    truncate_file(Path("sweep", before["t002"].onnx))
    truncate_file(next(Path("sweep/stages").glob("finetune-*/resume.pt")))
    shutil.copy("sweep/trials/t002.json", "sweep/trials/t002 (1).json")
    Path("sweep/trials/base.json").unlink()
    with pytest.raises(SlimError, match=r"base\.json is missing"):
        slimsweep.pick("sweep")

    table = resume_sweep()

    after = read_trials()
    assert [(row.trial, row.status) for row in table.rows] == [(name, "complete") for name in before]
    assert (
        call_counts["train_from_scratch"],
        call_counts["sparsify_model"],
        call_counts["finetune_model"],
    ) == (0, 0, 2)
    assert [after[name].weights == before[name].weights for name in before] == [True, False, True, False]
    assert find_damaged_weights(root, after.values()) == {}
    verify_stored_file(root, after["t002"].onnx)

    flip_tensor_bit(Path("sweep", after["t001"].weights))
    assert list(find_damaged_weights(root, after.values())) == ["t001"]


def test_damaged_baseline_is_retrained_and_checked_before_any_trial(monkeypatch):
    def fit_one_epoch(start, dataset, settings, *args, fit=stages.train_from_scratch):
        return fit(start, dataset, settings.model_copy(update={"epochs": 1}), *args)

    monkeypatch.setattr(stages, "train_from_scratch", fit_one_epoch)
    before = read_trials()
    truncate_file(Path("sweep", before["base"].weights))
    for _ in range(2):
        with pytest.raises(SlimError, match="Likely causes"):
            resume_sweep()
    after = read_trials()
    assert after["base"].measures.val.map50_95 < 0.02 < before["base"].measures.val.map50_95
    assert (after["t003"].status, after["t003"].started) == ("running", before["t003"].started)


def test_worker_with_another_evaluator_scores_nothing(call_counts, monkeypatch):
    def run_with_other_evaluator(controller, context, *args):
        run_trials_in_process(controller, dataclasses.replace(context, evaluator="other"), *args)

    monkeypatch.setattr(driver, "run_trials", run_with_other_evaluator)
    with pytest.raises(SlimError, match="but the driver has 'other'"):
        resume_sweep()
    assert call_counts == {}


def test_new_trials_use_the_new_device_model_and_interrupted_trial_keeps_its_own(monkeypatch):
    timings = read_trials()["base"].timings
    update_trial("base", timings={"host CPU": timings["host CPU"].model_copy(update={"device": "other CPU"})})
    new_model = LayerLatencyModel(block=8, rates=(0.001, 1e-7, 0, 0, 0), error=0)
    monkeypatch.setattr(driver, "measure_layer_latency_model", lambda *_: new_model)
    pruned = read_trials()["t003"].pruned

    resume_sweep({"trials": 4, "search.ratio": 0.2})

    after = read_trials()
    assert after["t004"].layer_times == new_model
    assert after["t003"].layer_times == after["t001"].layer_times != new_model
    assert after["t003"].pruned == pruned


def test_default_measure_may_follow_the_first_target(monkeypatch):
    monkeypatch.setattr(Target, "has_additive_latency", property(lambda target: target.threads == 1))
    accelerator = {"targets": {"host CPU": {"threads": 2}}}
    with pytest.raises(SlimError, match=r"prune\.measure = latency, not flops"):
        resume_sweep({"prune.measure": "flops"})
    resume_sweep(accelerator, write_sweep_file("prune.measure"))
    assert SweepDirectory("sweep").read_sweep().settings["prune"]["measure"] == "flops"
    assert read_trials()["t003"].effective_settings["prune"]["measure"] == "latency"


def test_corrected_space_is_tried_and_fixed_values_survive(call_counts, monkeypatch):
    update_trial("t001", status="failed", measures=None, weights=None)
    resume_sweep({"search.ratio": [0.35, 0.45], "search.layer_cap": [0.95, 0.9]})
    after = read_trials()
    assert (after["t001"].status, after["t001"].settings["layer_cap"] < 1) == ("complete", True)
    assert after["t001"].settings["ratio"] in {0.35, 0.45}
    assert after["t002"].settings["layer_cap"] == after["t003"].effective_settings["prune"]["layer_cap"] == 1

    def allocate_gpu(*args, allocate=preflight.allocate_resources):
        return dataclasses.replace(allocate(*args), gpus=1.0)

    monkeypatch.setattr(preflight, "allocate_resources", allocate_gpu)
    resume_sweep(file=write_sweep_file("finetune.echo", "search.layer_cap"))
    settings = SweepDirectory("sweep").read_sweep().settings
    assert settings["finetune"]["echo"] == after["t003"].effective_settings["finetune"]["echo"] == 3
    assert settings["search"]["layer_cap"] == 1


def test_sampler_may_change_on_resume(monkeypatch):
    sampled_names = []
    sample_independent = NSGAIISampler.sample_independent

    def record_and_sample(sampler, study, trial, name, distribution):
        sampled_names.append(name)
        return sample_independent(sampler, study, trial, name, distribution)

    monkeypatch.setattr(NSGAIISampler, "sample_independent", record_and_sample)
    table = resume_sweep({"trials": 4, "sampler": "nsga2", "search.ratio": {"low": 0.1, "high": 0.6}})
    assert "ratio" in sampled_names
    assert [trial.state.name for trial in table.study.trials] == ["COMPLETE"] * 4
    assert SweepDirectory("sweep").read_sweep().settings["sampler"] == "nsga2"
