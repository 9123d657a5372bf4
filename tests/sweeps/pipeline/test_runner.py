import json
import shutil
from collections import Counter, defaultdict
from types import SimpleNamespace

import pytest

from slimcore import stages
from slimcore.config.stage_settings import PruneSettings
from slimcore.errors import SlimError
from slimcore.pruning.pruner import PruningContext, prune_model
from slimcore.training import batch_size
from slimcore.training.loop import train_model
from slimcore.yolo.checkpoint import compute_weights_digest, load_checkpoint
from sweeps import driver
from sweeps.config.schema import read_settings
from sweeps.execution.stepper import TrialStepper
from sweeps.pipeline import stages as pipeline_stages
from sweeps.pipeline.context import TrialSpec
from sweeps.pipeline.events import (
    EpochCompleted,
    ModelExported,
    ModelPruned,
    SettingsResolved,
    StageBlocked,
    StageProgressed,
    StageStarted,
    TrialCompleted,
)
from sweeps.pipeline.locks import StageLockManager
from sweeps.pipeline.runner import TrialPipeline
from sweeps.planning.preflight import run_preflight
from sweeps.planning.resources import detect_local_resources
from tracking.storage.sweep_directory import SweepDirectory

pytestmark = pytest.mark.slow

SETTINGS = {"sparsity": 0.05, "schedule": "linear", "ratio": 0.4, "align": 8}


@pytest.fixture
def training_counts(monkeypatch):
    counts = Counter()

    def count_calls(name, function):
        def call_and_count(*args, **kwargs):
            counts[name] += 1
            return function(*args, **kwargs)

        monkeypatch.setattr(stages, function.__name__, call_and_count)

    count_calls("sparse", stages.sparsify_model)
    count_calls("finetune", stages.finetune_model)
    return counts


@pytest.fixture
def locks(tmp_path):
    return StageLockManager(SweepDirectory(tmp_path).root, {"levels", "prune"})


@pytest.fixture
def create_context(trained_checkpoint_path, get_dataset_path):
    def create_context(directory, finetune_epochs=1, **settings):
        overrides = {"model": trained_checkpoint_path, "data": get_dataset_path("detect")}
        overrides |= {"sparse.epochs": 1, "finetune.epochs": finetune_epochs, "prune.measure": "flops"}
        plan = run_preflight(read_settings(None, overrides | settings), [detect_local_resources()])
        return driver.create_trial_context(plan, SweepDirectory(directory))

    return create_context


@pytest.fixture
def start_trial(create_context, tmp_path, cpu, locks):
    context = create_context(tmp_path)

    def start_trial(trial_id, **settings):
        return TrialPipeline(context, TrialSpec(id=trial_id, settings=SETTINGS | settings), cpu, locks).run()

    return start_trial


def run_to_end(events):
    """Consume a pipeline's events, and return its outputs under the names that a record has."""
    outputs = SimpleNamespace(curves=defaultdict(tuple))
    for event in events:
        if isinstance(event, EpochCompleted):
            outputs.curves[event.stage] += event.epochs
        elif isinstance(event, ModelPruned):
            outputs.prune, outputs.pruned = event.report, event.file
    assert isinstance(event, TrialCompleted)
    outputs.weights, outputs.measures = event.weights, event.measures
    return outputs


def run_until(events, event_type):
    return next(event for event in events if isinstance(event, event_type))


def run_until_finetune(events):
    """Stop when the trial has requested the fine-tuning lock, and return its pruned model's file."""
    pruned_file = run_until(events, ModelPruned).file
    run_until(events, ModelExported)
    assert next(events).stage == "finetune"
    return pruned_file


def test_trials_share_stages_with_equal_inputs(start_trial, training_counts):
    first = run_to_end(start_trial("t1"))
    other_ratio = run_to_end(start_trial("t2", ratio=0.7))
    assert training_counts == {"sparse": 1, "finetune": 2}
    assert other_ratio.curves["sparse"] == first.curves["sparse"] != ()
    same_model = run_to_end(start_trial("t3", ratio=0.40001))
    assert training_counts == {"sparse": 1, "finetune": 2}
    assert (same_model.weights, same_model.measures) == (first.weights, first.measures)
    run_to_end(start_trial("t4", mode="no_shortcuts"))
    assert training_counts == {"sparse": 2, "finetune": 3}


def test_export_ends_the_step_before_any_finetuning(start_trial, training_counts, tmp_path):
    events = start_trial("t1", sparsity=0.0)
    stepper = TrialStepper("t1", events, SweepDirectory(tmp_path).root, device="untimed", slot_count=1000)
    exported = stepper.run_step()[-1]
    assert isinstance(exported, ModelExported)
    assert stepper.run_step()[-1] == StageStarted(trial_id="t1", stage="finetune")
    assert training_counts == {}
    assert exported.size.model_dump() == run_to_end(events).measures.model_dump(include={"params", "gflops"})


def test_release_deletes_only_entries_that_no_trial_needs(start_trial, locks, tmp_path):
    complete = run_to_end(start_trial("complete"))
    for trial_id in ("stopped", "duplicate", "interrupted"):
        pruned_file = run_until_finetune(
            start_trial(trial_id, ratio=0.6 if trial_id == "interrupted" else 0.7)
        )
        if trial_id != "duplicate":
            [key] = [key for key in locks._keys_by_trial[trial_id] if key.startswith("finetune")]
            (tmp_path / "stages" / key).mkdir()
            (tmp_path / "stages" / key / "resume.pt").touch()
    locks.release("interrupted")
    locks.release("complete", delete_unused=True)
    locks.release("stopped", delete_unused=True)
    locks.wait_for_cleanup()
    assert (len(list(tmp_path.glob("stages/prune-*"))), len(list(tmp_path.rglob("resume.pt")))) == (2, 2)
    locks.release("duplicate", delete_unused=True)
    locks.wait_for_cleanup()
    assert list(tmp_path.glob("stages/prune-*/*/model.pt")) == [tmp_path / pruned_file]
    assert len(list(tmp_path.rglob("resume.pt"))) == len(list(tmp_path.glob("stages/sparse-*/*/*.pt"))) == 1
    assert (tmp_path / complete.weights).exists()


def test_requeued_trial_keeps_its_shared_pruned_model(start_trial, locks, tmp_path):
    for trial_id in ("requeued", "duplicate"):
        pruned_file = run_until_finetune(start_trial(trial_id))
        locks.release(trial_id, delete_unused=trial_id == "duplicate")
    locks.wait_for_cleanup()
    assert (tmp_path / pruned_file).exists()


def test_zero_sparsity_skips_sparse_training(start_trial, training_counts):
    assert list(run_to_end(start_trial("t1", sparsity=0.0)).curves) == ["finetune"]
    assert training_counts == {"finetune": 1}


def test_blocked_trial_takes_over_a_stage_when_its_lock_is_released(start_trial, training_counts, locks):
    owner, blocked = start_trial("t1"), start_trial("t2")
    assert run_until(owner, StageProgressed).stage == "sparse"
    assert run_until(blocked, StageBlocked) == next(blocked) == StageBlocked(trial_id="t2", stage="sparse")
    owner.close()
    locks.release("t1")
    assert run_to_end(blocked).measures
    assert training_counts == {"sparse": 2, "finetune": 1}


def test_files_of_a_killed_attempt_are_ignored_and_deleted(start_trial, tmp_path, locks):
    weights = tmp_path / run_to_end(start_trial("t1")).weights
    entry_directory = weights.parents[1]
    (entry_directory / "manifest.json").unlink()
    weights.write_bytes(b"half a file")
    locks.release("t1")
    new_weights = tmp_path / run_to_end(start_trial("t2")).weights
    assert set(entry_directory.iterdir()) == {entry_directory / "manifest.json", new_weights.parent}
    assert new_weights != weights


KILL_AT_EACH_STAGE_SCRIPT = """
import json, os, signal, sys
import onnxslim, torch._dynamo
from slimcore.hardware import Hardware
from slimcore.training.loop import train_model
from sweeps import driver
from sweeps.config.schema import read_settings
from sweeps.pipeline import cache, context, events, locks, runner
from sweeps.planning import preflight, resources
from tracking.storage.sweep_directory import SweepDirectory

hardware, train_model.__kwdefaults__["save_every"] = Hardware.acquire("cpu", 1), 0
overrides = {"model": sys.argv[1], "data": sys.argv[2], "sparse.epochs": 2, "finetune.epochs": 2}
settings = read_settings(None, overrides | {"prune.measure": "flops"})
plan = preflight.run_preflight(settings, [resources.detect_local_resources()])
trial_context = driver.create_trial_context(plan, SweepDirectory(sys.argv[3]))

def run_attempt(fatal_stage):
    def write_manifest(entry, manifest, original=cache.StageCacheEntry.write_manifest):
        if entry.stage_name == fatal_stage:
            os.kill(os.getpid(), signal.SIGKILL)
        print("wrote", entry.stage_name, flush=True)
        return original(entry, manifest)

    cache.StageCacheEntry.write_manifest = write_manifest
    trial = context.TrialSpec(id="t", settings=json.loads(sys.argv[4]))
    lock_manager = locks.StageLockManager(trial_context.root)
    for event in runner.TrialPipeline(trial_context, trial, hardware, lock_manager).run():
        if isinstance(event, events.StageProgressed) and event.progress < 0.5:
            print("step", event.stage, flush=True)
    print(type(event).__name__, flush=True)

for fatal_stage in [*sys.argv[5:], None]:
    if not os.fork():
        run_attempt(fatal_stage)
        os._exit(0)
    os.wait()
"""


def test_process_killed_at_the_end_of_each_stage_repeats_no_saved_work(
    start_process, trained_checkpoint_path, get_dataset_path, tmp_path
):
    """Each process dies when its stage's files are written and the manifest is not."""
    names = ["batch", "survey", "sparse", "levels", "prune", "export", "finetune", "measure"]
    arguments = [trained_checkpoint_path, get_dataset_path("detect"), tmp_path, json.dumps(SETTINGS), *names]
    # The warning is about the script's own forks.
    program = ("-Wignore:This process:DeprecationWarning", "-c", KILL_AT_EACH_STAGE_SCRIPT)
    lines = start_process(*arguments, program=program).communicate(timeout=240)[0].splitlines()
    expected_lines = [*(f"wrote {name}" for name in names), "TrialCompleted"]
    assert [line for line in lines if not line.startswith("step")] == expected_lines
    assert lines.count("step sparse") == lines.count("step finetune") == 5
    assert len(list(tmp_path.glob("stages/*/*/model.*"))) == 6


def test_another_worker_resumes_from_the_last_epoch_saved_on_s3(s3_uri, create_context, cpu, monkeypatch):
    monkeypatch.setitem(train_model.__kwdefaults__, "save_every", 0)
    context = create_context(s3_uri, finetune_epochs=3)

    def start_attempt():
        trial = TrialSpec(id="t", settings=SETTINGS | {"sparsity": 0})
        return TrialPipeline(context, trial, cpu, StageLockManager(context.root)).run()

    first_attempt = start_attempt()
    assert [run_until(first_attempt, EpochCompleted).epochs[-1].epoch for _ in range(2)] == [1, 2]
    first_attempt.close()
    progress_events = [event for event in start_attempt() if isinstance(event, StageProgressed)]
    assert [round(18 * event.progress) for event in progress_events[:2]] == [13, 14]
    assert [epoch.epoch for epoch in progress_events[0].epochs] == [1, 2]
    assert not [file for file in context.root.list_entries(recursive=True) if file.base_name == "resume.pt"]


def test_stage_with_a_deleted_file_runs_again(start_trial, tmp_path, training_counts):
    shutil.rmtree((tmp_path / run_to_end(start_trial("t1")).weights).parent)
    assert (tmp_path / run_to_end(start_trial("t1")).weights).exists()
    assert training_counts == {"sparse": 1, "finetune": 2}


def test_default_recipe_prunes_in_steps_and_distills(start_trial, tmp_path):
    trial = run_to_end(start_trial("t1", criterion="fisher", mode="combined", align=4))
    assert len(trial.prune.steps) > 2
    assert "distill_loss" in trial.curves["finetune"][0].values
    assert (tmp_path / trial.pruned).exists()


def test_two_ratios_share_pruning_steps_and_match_standalone_pruning(
    start_trial, trained_model_and_dataset, cpu, tmp_path, monkeypatch
):
    recipe = {"criterion": "fisher", "mode": "channels", "align": 4}
    steps, apply_pruning_step = [], pipeline_stages.apply_pruning_step

    def record_step(model, report, step, *args):
        steps.append(step)
        return apply_pruning_step(model, report, step, *args)

    monkeypatch.setattr(pipeline_stages, "apply_pruning_step", record_step)
    high = run_to_end(start_trial("high", sparsity=0.0, ratio=0.6, **recipe))
    low = run_to_end(start_trial("low", sparsity=0.0, ratio=0.45, **recipe))
    assert len(steps) == len(high.prune.steps) < len(high.prune.steps) + len(low.prune.steps) - 2
    model, dataset = trained_model_and_dataset
    expected, _ = prune_model(
        model, PruneSettings(ratio=0.45, **recipe), PruningContext(dataset=dataset, hardware=cpu)
    )
    actual = load_checkpoint(tmp_path / low.pruned)
    assert compute_weights_digest(actual.model) == compute_weights_digest(expected.model)


def test_levels_are_removed_if_requested_and_within_the_ratio(start_trial):
    assert run_to_end(start_trial("low", levels="stage", ratio=0.01)).prune.levels is None
    assert run_to_end(start_trial("keep", levels="keep", ratio=0.6)).prune.levels is None
    report = run_to_end(start_trial("stage", levels="stage", ratio=0.6)).prune
    assert (report.levels.removed, report.levels.stage) == (("P4",), "P4")
    assert report.steps[0] > 0.2


def test_lowered_batch_size_is_fixed_for_the_sweep_and_must_still_fit(start_trial, monkeypatch):
    monkeypatch.setattr(batch_size, "find_max_batch_size", lambda *_: 8)
    run_to_end(start_trial("base"))
    monkeypatch.setattr(batch_size, "find_max_batch_size", lambda *_: 16)
    assert run_until(start_trial("t1"), StageProgressed).progress == 8 / 96
    monkeypatch.setattr(batch_size, "find_max_batch_size", lambda *_: 4)
    with pytest.raises(SlimError, match="batch of 8 no longer fits"):
        run_to_end(start_trial("base"))


@pytest.mark.parametrize(
    ("lr", "fitted_batch_size", "expected_lr"), [(0.008, 32, 0.00566), (0.008, 8, 0.004), (0.003, 32, 0.003)]
)
def test_only_a_raised_default_learning_rate_falls_with_the_batch_size(
    create_context, tmp_path, cpu, locks, monkeypatch, lr, fitted_batch_size, expected_lr
):
    monkeypatch.setattr(batch_size, "find_max_batch_size", lambda *_: fitted_batch_size)
    context = create_context(tmp_path, **{"train.batch": 64, "finetune.lr": lr})
    events = TrialPipeline(context, TrialSpec(id="t1", settings=SETTINGS), cpu, locks).run()
    settings = run_until(events, SettingsResolved).effective_settings
    assert settings["train"]["batch"] == fitted_batch_size
    assert settings["finetune"]["lr"] == pytest.approx(expected_lr, abs=1e-5)
